"""Loading of a timm network's pretrained weights, from a file or from a Hugging Face commit."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from ..exceptions import CovlibError
from ..paths import get_cache_directory
from .files import write_atomically
from .formatting import format_names

DEFAULT_BACKBONE = "timm/resnet18.a1_in1k"
# The commits that the report was computed with.
PINNED_REVISIONS = {
    DEFAULT_BACKBONE: "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet18.tv_in1k": "bbd144b3e5565108aad885f145491d11bc6ce807",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
}
# Environments behind a mirror may set HF_HUB_ETAG_TIMEOUT to years, which overflows httpcore2's epoll.
_MAX_TIMEOUT_SECONDS = 86_400


def resolve_model_name(name: str) -> str:
    """Return a model's full name: `resnet50` becomes `timm/resnet50.a1_in1k`.

    A third-party repository, `publisher/model`, keeps its name.
    """
    import timm

    name = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
    if re.fullmatch(r"(?!timm/)\w[\w.-]*/\w[\w.-]*", name):
        return name
    try:
        config: Any = timm.get_pretrained_cfg(name.removeprefix("timm/"), allow_unregistered=False)
    except RuntimeError as error:
        raise CovlibError(
            f"timm {timm.__version__} has no backbone named {name}. "
            "timm.list_pretrained() returns the valid names."
        ) from error
    suffix = f".{config.tag}" if config.tag else ""
    return f"timm/{config.architecture}{suffix}"


def load_from_file(name: str, weights_path: Path) -> nn.Module:
    """Build the network `name`, without its classifier, from the state dict in `weights_path`.

    timm converts the key names of other releases of the network.

    Raises:
        CovlibError: If the file is not a state dict, or its keys or shapes do not match.
    """
    if not name.startswith("timm/"):
        raise CovlibError(f"With `weights`, `backbone` must be a timm architecture; got {name}.")
    message = f"{weights_path} is not a state dict for {name}."
    overlay = {"state_dict": _read_state_dict(weights_path, message), "custom_load": False}
    try:
        with _record_incompatible_keys() as keys:
            network: Any = _create_network(name, pretrained_cfg_overlay=overlay)
    except Exception as error:  # Each architecture's key conversion raises its own types.
        reason = " ".join(str(error).split())[:200]
        raise CovlibError(f"{message} {reason}") from error
    del network.pretrained_cfg["state_dict"]  # A second copy of the weights.
    if keys["missing"]:
        raise CovlibError(f"{message} Missing keys: {format_names(keys['missing'], 3)}.")
    classifier_names = _get_classifier_names(name)
    unexpected = [key for key in keys["unexpected"] if key.split(".")[0] not in classifier_names]
    if unexpected:
        raise CovlibError(f"{message} Unexpected keys: {format_names(unexpected, 3)}.")
    return network


def load_from_hub(name: str, revision: str) -> tuple[nn.Module, str | None]:
    """Build the network `name`, without its classifier, from its published weights.

    Args:
        name: A result of `resolve_model_name`.
        revision: A commit, tag or branch. If empty, the commit in `PINNED_REVISIONS`, or else the
            first commit that this machine fetched.

    Returns:
        The network, and its commit. The commit is None for weights that are not on Hugging Face.

    Raises:
        CovlibError: If the weights cannot be downloaded or loaded.
    """
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    config = _get_pretrained_config(name)
    if not config.has_weights:
        raise CovlibError(f"{name} has no published weights. Pass a state dict file as `weights`.")
    pin_path = get_cache_directory() / "revisions" / name
    revision = revision or PINNED_REVISIONS.get(name, "")
    if not revision and pin_path.is_file():
        revision = pin_path.read_text()
    try:
        if not config.hf_hub_id:  # A few models have a fixed URL instead.
            return _create_network(name), None
        commit = _resolve_commit(config, revision)
        hub_id = f"{config.hf_hub_id}@{commit}"
        if name.startswith("timm/"):
            network = _create_network(name, pretrained_cfg_overlay={"hf_hub_id": hub_id})
        else:
            network = _create_network(f"hf-hub:{hub_id}")
    except KeyError as error:
        raise CovlibError(f"{name} is not a timm model: its config.json lacks {error}.") from error
    except Exception as error:  # The types depend on the HTTP library.
        raise CovlibError(
            f"Could not load {name} at revision {revision or 'main'} from Hugging Face: {error} "
            "To work offline, pass a state dict file as `weights`."
        ) from error
    if not revision:
        write_atomically(pin_path, commit.encode())
    return network, commit


def _get_pretrained_config(name: str) -> Any:
    """Return timm's `PretrainedCfg`. For a third-party model it has only the repository's name."""
    from timm.models import PretrainedCfg, get_pretrained_cfg

    if name.startswith("timm/"):
        return get_pretrained_cfg(name.removeprefix("timm/"))
    return PretrainedCfg(hf_hub_id=name)


def _get_classifier_names(name: str) -> set[str]:
    """Return the names of the network's top-level modules that contain a classifier."""
    layers = _get_pretrained_config(name).classifier or ()
    if isinstance(layers, str):
        layers = [layers]
    return {layer.split(".")[0] for layer in layers}


def _create_network(name: str, **options: Any) -> nn.Module:
    """Create a pretrained network without a classifier, preserving the global random state."""
    import timm

    with torch.random.fork_rng(devices=[]):
        return timm.create_model(
            name.removeprefix("timm/"), pretrained=True, num_classes=0, **options
        )


def _read_state_dict(path: Path, message: str) -> dict[str, Any]:
    """Read a non-empty state dict, or raise a CovlibError that starts with `message`."""
    from timm.models import load_state_dict

    try:
        state_dict = load_state_dict(str(path), use_ema=False)
    except Exception as error:  # Unpickling arbitrary bytes can raise almost any type.
        raise CovlibError(
            f"{message} It may be truncated, a web page saved by mistake, or a safetensors file "
            "whose name does not end in .safetensors."
        ) from error
    if not state_dict:  # timm would download the published weights instead.
        raise CovlibError(f"{message} It is empty.")
    return state_dict


@contextmanager
def _record_incompatible_keys() -> Iterator[dict[str, list[str]]]:
    """Record the result of `load_state_dict` on a network that is built inside this context.

    timm loads a network without its classifier non-strictly, and returns no list of the mismatches.
    """
    keys: dict[str, list[str]] = {}
    with ExitStack() as hooks:

        def record_keys(module: nn.Module, result: Any) -> None:
            keys.update(missing=result.missing_keys, unexpected=result.unexpected_keys)

        def attach_hook(parent: nn.Module, name: str, child: nn.Module) -> None:
            hooks.enter_context(parent.register_load_state_dict_post_hook(record_keys))

        hooks.enter_context(register_module_module_registration_hook(attach_hook))
        yield keys


def _resolve_commit(config: Any, revision: str) -> str:
    """Return the commit hash of a branch or tag. With a hash, cached files load offline."""
    from huggingface_hub import hf_hub_download

    if re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    filename = config.hf_hub_filename or "config.json"
    # The file is downloaded to snapshots/<commit>/<filename>.
    path = Path(hf_hub_download(config.hf_hub_id, filename, revision=revision or None))
    return path.parents[filename.count("/")].name
