"""Backbone features compared with timm and torchvision, the feature cache, and weight loading."""

import re
import shutil
from functools import partial
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
from image_directories import TINY_BACKBONE, make_image, write_random_weights
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torchvision import models, transforms

from covlib import CovlibError
from covlib.io import backbone, pretrained
from covlib.io.backbone import load_backbone
from covlib.io.images.reader import read_unlabeled_images


@pytest.fixture
def images(domain_directories, isolated_cache):
    return read_unlabeled_images(domain_directories["source"])


@pytest.fixture
def load_tiny_backbone(tmp_path):
    """A function that returns a new instance of one backbone, with an empty in-memory cache."""
    write_random_weights(tmp_path / "tiny.safetensors")

    def load_uncached():
        backbone._load_cached.cache_clear()
        return load_backbone(tmp_path / "tiny.safetensors", TINY_BACKBONE)

    return load_uncached


def assert_close(actual, expected):
    assert (actual - expected).abs().max() < 1e-5 * expected.abs().max()


@torch.no_grad()
def compute_timm_features(network, images):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    batch = torch.stack([transform(Image.open(image.path)) for image in images])
    return network.forward_head(network.forward_features(batch), pre_logits=True)


@pytest.mark.parametrize("name", [TINY_BACKBONE, "test_vit.r160_in1k", "efficientvit_m0"])
def test_features_match_timm(name, images, tmp_path, device):
    network = write_random_weights(tmp_path / "w.safetensors", name)
    model = load_backbone(tmp_path / "w.safetensors", name)
    assert_close(
        model.extract_features(images, device=device), compute_timm_features(network, images)
    )


@torch.no_grad()
def test_default_backbone_matches_torchvision_on_a_95_percent_center_crop(images, weights):
    network = models.resnet18().eval()
    network.load_state_dict(load_file(weights))
    network.fc = torch.nn.Identity()
    square = ImageOps.fit(Image.open(images[0].path), (224, 224), bleed=0.025)
    normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    expected = network(normalize(transforms.ToTensor()(square))[None])
    assert_close(load_backbone(weights).extract_features(images[:1]), expected)


def test_features_ignore_global_torch_settings_and_preserve_them(
    images, load_tiny_backbone, request
):
    single_threaded = load_tiny_backbone().extract_features(images)
    shutil.rmtree(load_tiny_backbone().cache_directory)
    # monkeypatch would undo this with delattr, which the backend object does not support.
    conv = torch.backends.mkldnn.conv
    request.addfinalizer(partial(setattr, conv, "fp32_precision", conv.fp32_precision))
    conv.fp32_precision = "bf16"
    rng_state = torch.get_rng_state()
    torch.set_num_threads(2)
    try:
        assert torch.equal(load_tiny_backbone().extract_features(images), single_threaded)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert torch.backends.mkldnn.conv.fp32_precision == "bf16"
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_elongated_image_is_cropped_before_resizing(load_tiny_backbone, isolated_cache, tmp_path):
    for name, size in ("strip", (200_000, 1)), ("square", (9, 9)):
        Image.new("RGB", size, "red").save(tmp_path / f"{name}.png")
    assert_close(*load_tiny_backbone().extract_features(read_unlabeled_images(tmp_path)))


def test_features_are_cached_by_image_and_weights(images, load_tiny_backbone, tmp_path):
    features = load_tiny_backbone().extract_features(images[:2])
    write_random_weights(tmp_path / "other.safetensors", seed=1)
    other = load_backbone(tmp_path / "other.safetensors", TINY_BACKBONE).extract_features(
        images[:2]
    )
    assert not torch.equal(*features)
    assert not torch.equal(other, features)

    images[0].path.unlink()
    state_dict = {
        f"module.{key}": value for key, value in load_file(tmp_path / "tiny.safetensors").items()
    }
    torch.save({"epoch": 3, "state_dict": state_dict}, tmp_path / "same.pth")
    assert torch.equal(
        load_backbone(tmp_path / "same.pth", TINY_BACKBONE).extract_features(images[:2]), features
    )


def test_corrupt_cache_entries_are_recomputed(images, load_tiny_backbone):
    features = load_tiny_backbone().extract_features(images[:5])
    empty, truncated, zeroed, narrow, non_finite = sorted(
        load_tiny_backbone().cache_directory.iterdir()
    )
    empty.write_bytes(b"")
    truncated.write_bytes(truncated.read_bytes()[:-8])
    zeroed.write_bytes(bytes(zeroed.stat().st_size))
    np.save(narrow, np.ones(3, np.float32))
    np.save(non_finite, np.load(non_finite) * np.nan)
    assert_close(load_tiny_backbone().extract_features(images[:5]), features)
    assert np.array_equal(np.load(empty), features[0])


def test_callback_stops_extraction_and_finished_batches_stay_cached(images, load_tiny_backbone):
    before_batch = Mock(side_effect=[None, TimeoutError])
    model = load_tiny_backbone()
    with pytest.raises(TimeoutError):
        model.extract_features(images, before_batch=before_batch)
    assert len(list(model.cache_directory.iterdir())) == backbone._BATCH_SIZE


def test_missing_device_is_reported(images, load_tiny_backbone):
    with pytest.raises(CovlibError, match="`device` is cuda:99"):
        load_tiny_backbone().extract_features(images, device="cuda:99")


def test_truncated_image_is_reported(load_tiny_backbone, isolated_cache, tmp_path):
    path = tmp_path / "truncated.jpg"
    make_image(0, (9, 9, 9)).save(path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(CovlibError, match="Cannot read the image .*truncated.jpg"):
        load_tiny_backbone().extract_features(read_unlabeled_images(tmp_path))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("page.pth", b"<html>Not actual</html>"),
        ("page.safetensors", b"<html>Not actual</html>"),
        ("text.pth", b"https://example.org has moved"),
        ("empty.pth", b""),
        ("list.pth", [1]),
        ("no_keys.pth", {}),
        ("other_keys.pth", {"encoder.weight": torch.zeros(1)}),
        ("keys.pth", {"conv1.weight": torch.zeros(1)}),
        ("numbers.pth", {1: 2}),
    ],
)
def test_invalid_weights_file_is_reported(name, content, tmp_path):
    path = tmp_path / name
    with pytest.raises(CovlibError, match=f"{name} does not exist"):
        load_backbone(path, TINY_BACKBONE)
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        torch.save(content, path)
    with pytest.raises(CovlibError, match=f"{name} is not a state dict"):
        load_backbone(path, TINY_BACKBONE)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bn1.running_var": None}, "Missing keys: bn1.running_var"),
        ({"layer4.1.conv1.weight": torch.zeros(1)}, "Unexpected keys: layer4.1.conv1.weight"),
    ],
)
def test_partly_matching_weights_are_rejected(changes, message, tmp_path):
    state_dict = write_random_weights(tmp_path / "w.safetensors").state_dict() | changes
    torch.save(
        {key: value for key, value in state_dict.items() if value is not None}, tmp_path / "w.pth"
    )
    with pytest.raises(CovlibError, match=message):
        load_backbone(tmp_path / "w.pth", TINY_BACKBONE)


def test_replaced_classifier_and_ema_weights_are_ignored(load_tiny_backbone, tmp_path):
    state_dict = load_file(tmp_path / "tiny.safetensors")
    state_dict = {key.replace("fc.", "fc.1."): value for key, value in state_dict.items()}
    ema = {key: 2 * value for key, value in state_dict.items()}
    torch.save({"state_dict": state_dict, "state_dict_ema": ema}, tmp_path / "w.pth")
    assert load_backbone(tmp_path / "w.pth", TINY_BACKBONE).digest == load_tiny_backbone().digest


@pytest.mark.slow
def test_swin_loads_with_its_original_key_names(tmp_path):
    name = "swin_tiny_patch4_window7_224"
    state_dict = write_random_weights(tmp_path / "timm.safetensors", name).state_dict()
    original = {"layers.0.blocks.1.attn_mask": torch.zeros(64, 49, 49)}
    for key, value in state_dict.items():
        key = re.sub(r"(\d)\.downsample", lambda match: f"{int(match[1]) - 1}.downsample", key)
        original[key.replace("head.fc.", "head.")] = value
    torch.save({"model": original}, tmp_path / "original.pth")
    loaded = pretrained.load_from_file(
        pretrained.resolve_model_name(name), tmp_path / "original.pth"
    )
    expected = {key: value for key, value in state_dict.items() if not key.startswith("head.")}
    torch.testing.assert_close(loaded.state_dict(), expected, rtol=0, atol=0)


def test_model_names_are_resolved_or_rejected():
    spellings = "resnet50", "timm/resnet50", "resnet50.a1_in1k", "hf-hub:timm/resnet50.a1_in1k"
    assert set(map(pretrained.resolve_model_name, spellings)) == {"timm/resnet50.a1_in1k"}
    for invalid_name in "resnet51", "resnet50.nothing", "timm/../x", "/tmp/weights.pth":
        with pytest.raises(CovlibError, match="has no backbone named"):
            load_backbone(name=invalid_name)


def test_name_stays_pinned_to_the_first_fetched_commit(isolated_cache, tmp_path, monkeypatch):
    old_commit, new_commit = "a" * 40, "b" * 40
    for seed, commit in enumerate([old_commit, new_commit]):
        write_random_weights(tmp_path / commit / "model.safetensors", seed=seed)

    def download(repo_id, filename, revision=None, **_):
        return str(tmp_path / (revision or main_commit) / filename)

    def load_uncached(name):
        backbone._load_cached.cache_clear()
        return load_backbone(name=name)

    for module in huggingface_hub, timm.models._hub:
        monkeypatch.setattr(module, "hf_hub_download", download)
    main_commit = old_commit
    first = load_uncached(TINY_BACKBONE)
    main_commit = new_commit
    assert load_uncached(f"{TINY_BACKBONE}@{new_commit}").digest != first.digest
    second = load_uncached(TINY_BACKBONE)
    assert second.digest == first.digest
    assert second.revision == first.revision == old_commit
    shutil.rmtree(tmp_path / old_commit)
    message = f"Could not load timm/{TINY_BACKBONE} at revision {old_commit}.* as `weights`"
    with pytest.raises(CovlibError, match=message):
        load_uncached(TINY_BACKBONE)


def test_third_party_model_uses_its_own_preprocessing(images, tmp_path, monkeypatch):
    snapshot = tmp_path / ("a" * 40)
    network = write_random_weights(snapshot / "model.safetensors")
    network.pretrained_cfg |= {"input_size": (3, 48, 80), "mean": (0.1, 0.2, 0.3)}
    timm.models._hub.save_config_for_hf(network, snapshot / "config.json")
    for module in huggingface_hub, timm.models._hub:
        monkeypatch.setattr(
            module, "hf_hub_download", lambda repo_id, filename, **_: str(snapshot / filename)
        )
    model = load_backbone(name="someone/tuned")
    assert model.revision == snapshot.name
    assert_close(model.extract_features(images), compute_timm_features(network, images))

    (snapshot / "config.json").write_text('{"model_type": "vit"}')
    with pytest.raises(CovlibError, match="someone/other is not a timm model"):
        load_backbone(name="someone/other")
