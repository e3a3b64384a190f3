"""Fast and reproducible inference with a frozen network, on the CPU or an accelerator."""

import copy
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from ..exceptions import CovlibError


def check_device(device: str) -> torch.device:
    """Return `device` as a torch device, without creating a CUDA context.

    Raises:
        CovlibError: If `device` is not a device string, or this machine has no such device.
    """
    try:
        parsed_device = torch.device(device)
    except RuntimeError:
        parsed_device = None
    # torch stores the index in 8 bits, and so would parse "cuda:256" as "cuda:0".
    if parsed_device is None or str(parsed_device) != str(device):
        raise CovlibError(f"`device` must be cpu, cuda or cuda:N; got {device!r}.")
    if parsed_device.type == "cuda":
        device_count = torch.cuda.device_count()
        if (parsed_device.index or 0) >= device_count:
            raise CovlibError(
                f"`device` is {device}, and torch {torch.__version__} finds {device_count} CUDA "
                "devices. Install a CUDA build on a machine with a GPU, or set `device` to cpu."
            )
        return parsed_device
    try:
        torch.zeros(1, device=parsed_device).cpu()
    except Exception as error:  # Each missing backend raises its own type.
        reason = str(error).partition("\n")[0][:200]
        raise CovlibError(f"`device` is {device}, which torch cannot use: {reason}") from error
    return parsed_device


def make_forward_function(network: nn.Module, device: str) -> Callable[[Tensor], Tensor]:
    """Return a thread-safe function that runs a copy of `network` on `device`.

    The function takes and returns tensors on the CPU.
    """
    network = copy.deepcopy(network)
    if check_device(device).type == "cpu":
        return _optimize_for_cpu(network)
    network.to(device)
    device_lock = threading.Lock()

    def forward(batch: Tensor) -> Tensor:
        with device_lock:  # One batch is in device memory, while the other threads decode images.
            return network(batch.to(device)).cpu()

    return forward


def _optimize_for_cpu(network: nn.Module) -> nn.Module:
    """Convert `network` to channels-last layout, and fuse and chunk the layers of a ResNet."""
    from timm.models import ResNet

    if type(network) is ResNet:
        _fuse_batch_norms(network)
        *early_layers, layer3, layer4, pool, head = network.children()
        network = nn.Sequential(_ChunkedSequential(*early_layers), layer3, layer4, pool, head)
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _fuse_batch_norms(resnet: nn.Module) -> None:
    """Fuse each batch norm into the preceding convolution, in place.

    This relies on a ResNet registering its layers in the order in which it calls them.
    """
    for parent in list(resnet.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())


class _ChunkedSequential(nn.Sequential):
    """Runs two images at a time, so that large feature maps stay in the processor's cache.

    This suits only early layers. Late layers have small maps and large weights, and are faster on
    the whole batch.
    """

    def forward(self, batch: Tensor) -> Tensor:
        return torch.cat([nn.Sequential.forward(self, chunk) for chunk in batch.split(2)])


@contextmanager
def create_thread_pool() -> Iterator[ThreadPoolExecutor]:
    """Replace torch's intra-op threads with a pool of the same size, within this context.

    Each operation then runs on one thread, so its rounding does not depend on the thread count.
    """
    thread_count = torch.get_num_threads()
    pool = ThreadPoolExecutor(thread_count)
    torch.set_num_threads(1)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)  # Python aborts if it exits with a thread inside torch.
        torch.set_num_threads(thread_count)


@contextmanager
def use_full_precision() -> Iterator[None]:
    """Disable TF32 and bfloat16 in float32 operations, since all devices share the feature cache."""
    backends: Any = torch.backends
    settings = (
        backends.cudnn.conv,
        backends.cuda.matmul,
        backends.mkldnn.conv,
        backends.mkldnn.matmul,
    )
    reduced_precisions = [
        (setting, setting.fp32_precision)
        for setting in settings
        if setting.fp32_precision not in ("none", "ieee")
    ]
    for setting, _ in reduced_precisions:
        setting.fp32_precision = "ieee"
    try:
        yield
    finally:
        for setting, precision in reduced_precisions:
            setting.fp32_precision = precision
