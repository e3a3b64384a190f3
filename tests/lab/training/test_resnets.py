"""The ResNet-18 variants against torchvision and timm, and their warm-start checkpoint."""

from copy import deepcopy

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import resnet18

from covlib.io import pretrained
from covlib.lab.datasets.augment import normalize_images
from covlib.lab.datasets.cifar import load_cifar10
from covlib.lab.options import RunOptions
from covlib.lab.planning.training_study import Planner
from covlib.lab.studies.cifar10_finetune import VIEWS
from covlib.lab.training import models, network_training, resnets


def test_matmul_convolution_matches_conv2d():
    layer = resnets.MatmulConv2d(5, 7, 3, padding=1, bias=False).double()
    inputs = torch.randn(3, 5, 2, 2).double().requires_grad_()
    grad_output = torch.randn(3, 7, 2, 2).double()
    actual, expected = layer(inputs), F.conv2d(inputs, layer.weight, padding=1)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, (inputs, layer.weight), grad_output),
        torch.autograd.grad(expected, (inputs, layer.weight), grad_output),
    )


def test_domain_specific_batch_norm_matches_one_pass_per_domain():
    layer, reference = resnets.DomainSpecificBatchNorm2d(3), nn.BatchNorm2d(3)
    source, target = torch.randn(4, 3, 2, 2), 5 + 2 * torch.randn(4, 3, 2, 2)
    batch = torch.cat([source, target])
    torch.testing.assert_close(layer(batch), torch.cat([reference(source), reference(target)]))
    torch.testing.assert_close(layer.eval()(batch), reference.eval()(batch))


@pytest.mark.slow
@pytest.mark.parametrize("cpu_has_bfloat16", [True, False])
def test_cifar_resnet18_runs_in_mixed_precision(cpu_has_bfloat16, device, monkeypatch):
    monkeypatch.setattr(resnets, "CPU_HAS_BFLOAT16", cpu_has_bfloat16)
    config = {"model": "resnet18", "task": "views", "width": 512, "seed": 0}
    network, last_stage_outputs = models.build_network(config).to(device), []
    network.body[0][0].layer4.register_forward_hook(
        lambda module, inputs, output: last_stage_outputs.append(output)
    )
    features = network.body(torch.randn(4, 3, 32, 32, device=device))
    assert features.shape == (4, 512)
    assert features.dtype == torch.float32
    expected_dtype = torch.bfloat16 if cpu_has_bfloat16 or device == "cuda" else torch.float32
    assert last_stage_outputs[0].dtype == expected_dtype
    assert last_stage_outputs[0].shape[2:] == (4, 4)

    with torch.device("meta"):
        expected_shapes = [parameter.shape for parameter in resnet18(num_classes=10).parameters()]
    actual_shapes = [parameter.shape for parameter in network.parameters()]
    assert actual_shapes[1:] == expected_shapes[1:]  # Only the stem differs.


@pytest.mark.slow
def test_pretrained_resnet18_matches_timm(cifar10_directory):
    images = load_cifar10(cifar10_directory).images[:8]
    reference = deepcopy(pretrained.load_from_hub(resnets.IMAGENET_WEIGHTS, "")[0]).eval()
    preprocessing = timm.data.resolve_model_data_config(reference)
    mean, std = (torch.tensor(preprocessing[key])[:, None, None] for key in ("mean", "std"))
    enlarged = F.interpolate(images.permute(0, 3, 1, 2) / 255, 64, mode="bilinear")
    expected = reference((enlarged - mean) / std)
    body = nn.Sequential(*resnets.build_pretrained_resnet18(domain_specific_bn=True)).eval()
    actual = body(normalize_images(images))
    assert (actual - expected).norm() < 0.05 * expected.norm()  # bfloat16 against float32.


@pytest.mark.slow
def test_all_methods_and_seeds_share_one_warm_start(cifar10_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(network_training, "get_cache_directory", lambda: tmp_path)
    planner, run_options = Planner(VIEWS, "smoke", {}), RunOptions(data_dir=cifar10_directory)
    configs = [
        planner.build_config("main", "none", 0, {}),
        planner.build_config("main", "coral", 1, {}),
    ]
    first_state, second_state = (
        network_training.prepare_run(config, run_options)[0].state_dict() for config in configs
    )
    torch.testing.assert_close(first_state, second_state, rtol=0, atol=0)
    assert len(list(tmp_path.glob("*/*.pt"))) == 1
    for name, initial_value in models.build_network(configs[0]).named_parameters():
        assert not torch.equal(first_state[name], initial_value)
