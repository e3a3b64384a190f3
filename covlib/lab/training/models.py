"""The studies' networks: a body that computes features, and a head on those features."""

import torch
from torch import Tensor, nn

from ..config import Config
from ..randomness import use_seed
from . import resnets

CLASS_COUNT = 10  # Of CIFAR-10 and of the toy task.
TOY_INPUT_WIDTH = 32
REGULARIZED_HEAD = "regularised"  # The stored value of config["model"].
DROPOUT_RATE = 0.5


class Network(nn.Module):
    """A feature extractor `body` and a `head`. The alignment loss acts on the body's output.

    A training batch concatenates two branches: two views, or the source and the target.
    `target_scales` are optional fixed factors on the second branch's feature channels.
    """

    target_scales: Tensor | None

    def __init__(self, body: nn.Module, head: nn.Module, target_scales: Tensor | None) -> None:
        super().__init__()
        self.body, self.head = body, head
        self.register_buffer("target_scales", target_scales)

    def scale_target(self, features: Tensor) -> Tensor:
        """Multiply the second branch's `features` by `target_scales`, if there are any."""
        return features if self.target_scales is None else features * self.target_scales

    def encode_branches(self, inputs: Tensor) -> Tensor:
        """Return the features of both branches, which pass through the body as one batch."""
        features = self.body(inputs)
        if self.target_scales is None:
            return features
        first, second = features.chunk(2)
        return torch.cat([first, self.scale_target(second)])

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features of both branches, and the head's outputs on them."""
        features = self.encode_branches(inputs)
        return features, self.head(features)


def sample_channel_scales(width: int, sigma: float, seed: int) -> Tensor:
    """Draw a log-normal scale, exp(sigma · N(0, 1)), for each of `width` channels."""
    generator = torch.Generator().manual_seed(1_000_003 + seed)
    return (sigma * torch.randn(width, generator=generator)).exp()


class _DownsampleAndFlatten(nn.Module):
    """Flattens images at 16 × 16, where an MLP is as accurate as at 32 × 32 and 4 times cheaper."""

    def forward(self, images: Tensor) -> Tensor:
        return nn.functional.avg_pool2d(images, 2).permute(0, 2, 3, 1).flatten(1)


class _UniformDropout(nn.Module):
    """Dropout by uniform draws. The Bernoulli draws of `nn.Dropout` would dominate a head's step."""

    def forward(self, features: Tensor) -> Tensor:
        if not self.training:
            return features
        return features * (torch.rand_like(features) > DROPOUT_RATE) / (1 - DROPOUT_RATE)


def build_dense_block(input_width: int, width: int) -> list[nn.Module]:
    """Return a linear layer, BatchNorm and ReLU."""
    return [nn.Linear(input_width, width, bias=False), nn.BatchNorm1d(width), nn.ReLU(inplace=True)]


def _build_conv_block(
    input_channels: int, channels: int, *, pool: bool, kernel_size: int = 3, stride: int = 1
) -> list[nn.Module]:
    """Return a convolution, optional 2 × 2 max pooling, BatchNorm and ReLU."""
    layers: list[nn.Module] = [
        nn.Conv2d(input_channels, channels, kernel_size, stride, padding=1, bias=False)
    ]
    if pool:
        layers.append(nn.MaxPool2d(2))
    return [*layers, nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]


def build_convnet(width: int) -> list[nn.Module]:
    """Return the layers of a four-block ConvNet that outputs `width` features."""
    return [
        *_build_conv_block(3, 32, pool=True, kernel_size=4, stride=2),
        *_build_conv_block(32, 64, pool=True),
        *_build_conv_block(64, 64, pool=False),
        *_build_conv_block(64, width, pool=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    ]


def _build_body(config: Config, input_width: int) -> list[nn.Module]:
    model, width = config["model"], config["width"]
    domain_specific_bn = config.get("apart", False)
    if model == "resnet18":
        return resnets.build_cifar_resnet18(domain_specific_bn)
    if model == "imagenet-resnet18":
        return resnets.build_pretrained_resnet18(domain_specific_bn)
    if model == REGULARIZED_HEAD:
        return [_UniformDropout(), *build_dense_block(input_width, width)]
    if input_width:
        return build_dense_block(input_width, width)
    if model == "toy":
        return build_dense_block(TOY_INPUT_WIDTH, width)
    if model == "mlp":
        return [_DownsampleAndFlatten(), *build_dense_block(16 * 16 * 3, width)]
    if model == "convnet":
        return build_convnet(width)
    raise ValueError(f'config["model"] is {model!r}, which is not a known model.')


def _build_head(config: Config) -> nn.Module:
    width = config["width"]
    if config["task"] == "contrastive":
        return nn.Sequential(*build_dense_block(width, width), nn.Linear(width, 64))
    return nn.Linear(width, config.get("classes", CLASS_COUNT))


def build_network(config: Config, input_width: int = 0) -> Network:
    """Build the config's network. Its initial weights depend on the seed, and not on the method.

    `input_width` is the width of the frozen features, for a model that is trained on those.
    """
    with use_seed(config["seed"]):
        body = nn.Sequential(*_build_body(config, input_width))
        head = _build_head(config)
    target_scales = None
    if (scale_sigma := config.get("gain")) is not None:
        target_scales = sample_channel_scales(config["width"], scale_sigma, config["seed"])
    network = Network(body, head, target_scales)
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
