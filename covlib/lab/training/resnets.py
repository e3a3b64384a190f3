"""ResNet-18 bodies for 32 × 32 images in mixed precision, randomly initialized or pretrained."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...io import pretrained

IMAGENET_WEIGHTS = "timm/resnet18.tv_in1k"
_IMAGENET_MEAN, _IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
# Without hardware support, bfloat16 is many times slower than float32.
CPU_HAS_BFLOAT16 = any(
    is_supported
    for name, is_supported in getattr(torch.cpu, "get_capabilities", dict)().items()
    if "bf16" in name
)
# For each of the four output positions, the entries of a 3 × 3 kernel that overlap a 2 × 2 input.
_OVERLAPPING_ENTRIES = [4, 5, 7, 8, 3, 4, 6, 7, 1, 2, 4, 5, 0, 1, 3, 4]


class DomainSpecificBatchNorm2d(nn.BatchNorm2d):
    """BatchNorm that, in training, normalizes each half of the batch by its own statistics."""

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training:
            return super().forward(inputs)
        source, target = inputs.chunk(2)
        return torch.cat([super().forward(source), super().forward(target)])


class MatmulConv2d(nn.Conv2d):
    """A padded 3 × 3 convolution of 2 × 2 inputs as one matmul: 3 times as fast on a CPU."""

    def forward(self, inputs: Tensor) -> Tensor:
        kernel = self.weight.to(inputs.dtype).permute(0, 2, 3, 1).flatten(1, 2)  # [out, 9, in]
        entries = torch.tensor(_OVERLAPPING_ENTRIES, device=inputs.device)
        matrix = kernel.index_select(1, entries).view(4 * self.out_channels, -1)
        outputs = F.linear(inputs.permute(0, 2, 3, 1).flatten(1), matrix)
        return outputs.view(len(inputs), -1, 2, 2).contiguous(memory_format=torch.channels_last)


class _ImageNetPreprocessing(nn.Module):
    """Renormalizes inputs by ImageNet's channel statistics, and doubles their height and width."""

    def forward(self, images: Tensor) -> Tensor:
        mean, std = 255 * images.new_tensor([_IMAGENET_MEAN, _IMAGENET_STD])
        pixels = 64 * images + 128  # Inverts `augment.normalize_images`.
        standardized = (pixels - mean[:, None, None]) / std[:, None, None]
        return F.interpolate(standardized, scale_factor=2, mode="bilinear")


class _MixedPrecision(nn.Sequential):
    """Runs its layers under bfloat16 autocast where that is fast, and returns float32."""

    def forward(self, images: Tensor) -> Tensor:
        enabled = images.is_cuda or CPU_HAS_BFLOAT16
        with torch.autocast(images.device.type, torch.bfloat16, enabled):
            return super().forward(images).float()


def _build_headless_resnet18(domain_specific_bn: bool, **options: Any) -> Any:
    import torchvision  # The import takes a second, and the other models do not need it.

    norm_layer = DomainSpecificBatchNorm2d if domain_specific_bn else None
    model = torchvision.models.resnet18(norm_layer=norm_layer, **options)
    model.fc = nn.Identity()
    return model


def build_cifar_resnet18(domain_specific_bn: bool) -> list[nn.Module]:
    """Build the usual CIFAR-10 variant, with a 3 × 3 stem and no max pooling."""
    model = _build_headless_resnet18(domain_specific_bn, zero_init_residual=True)
    model.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    model.maxpool = nn.Identity()
    return [_MixedPrecision(model)]


def build_pretrained_resnet18(domain_specific_bn: bool) -> list[nn.Module]:
    """Build torchvision's model with ImageNet weights, for images enlarged to 64 × 64."""
    model = _build_headless_resnet18(domain_specific_bn)
    # At that image size, these three convolutions receive 2 × 2 feature maps.
    first_block, second_block = model.layer4
    first_block.conv2, second_block.conv1, second_block.conv2 = (
        MatmulConv2d(512, 512, 3, padding=1, bias=False) for _ in range(3)
    )
    model.load_state_dict(pretrained.load_from_hub(IMAGENET_WEIGHTS, "")[0].state_dict())
    return [_ImageNetPreprocessing(), _MixedPrecision(model)]
