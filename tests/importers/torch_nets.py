"""Nets as people write them in PyTorch, with random weights and statistics."""

import torch
from torch import nn
from torch.nn import functional
from torchvision import models


def block(inputs, outputs, kernel=3, stride=1, groups=1, activation=nn.ReLU):
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class UNet(nn.Module):
    """On an odd size, so that it pads what it has enlarged. Each level goes up in another of the usual ways."""

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([block(3, 8), block(8, 8), block(8, 8), block(8, 8)])
        self.up = nn.ModuleList(
            [
                nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
                nn.ConvTranspose2d(8, 8, 2, 2),
                nn.Upsample(scale_factor=2, mode="bilinear"),
            ]
        )
        self.merge = nn.ModuleList(block(16, 8) for _ in self.up)
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, x):
        skips = [self.down[0](x)]
        for down in self.down[1:]:
            skips.append(down(functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x, skip = up(x), skips.pop()
            rows, columns = skip.size(2) - x.size(2), skip.size(3) - x.size(3)
            x = functional.pad(x, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])
            x = merge(torch.cat([skip, x], 1))
        return self.head(x).softmax(1)


class YoloNeck(nn.Module):
    """Focus, a split block, fast pyramid pooling, and a path down and up again."""

    def __init__(self):
        super().__init__()
        self.focus, self.split = block(12, 16, activation=nn.SiLU), block(8, 8, activation=nn.Mish)
        self.down, self.pyramid = block(16, 16, stride=2, activation=nn.SiLU), block(64, 16, 1, activation=nn.SiLU)
        self.fine, self.again = block(32, 16, activation=lambda: nn.LeakyReLU(0.1)), block(16, 16, stride=2)
        self.heads = nn.ModuleList([nn.Conv2d(16, 18, 1), nn.Conv2d(32, 18, 1)])

    def forward(self, x):
        x = self.focus(torch.cat([x[..., ::2, ::2], x[..., 1::2, ::2], x[..., ::2, 1::2], x[..., 1::2, 1::2]], 1))
        kept, worked = x.chunk(2, 1)
        fine = torch.cat([kept, worked + self.split(worked)], 1)
        pools = [self.down(fine)]
        for _ in range(3):
            pools.append(functional.max_pool2d(pools[-1], 5, 1, 2))
        coarse = self.pyramid(torch.cat(pools, 1))
        fine = self.fine(torch.cat([functional.interpolate(coarse, scale_factor=2.0), fine], 1))
        return self.heads[0](fine), self.heads[1](torch.cat([self.again(fine), coarse], 1)).sigmoid()


class FaceNet(nn.Module):
    """PReLU, squeeze-and-excite, a global depthwise convolution, and an embedding of unit length."""

    def __init__(self):
        super().__init__()
        self.stem = block(3, 16, stride=2, activation=lambda: nn.PReLU(16))
        self.body = nn.Sequential(nn.BatchNorm2d(16), block(16, 16, groups=16, activation=lambda: nn.PReLU(16)))
        self.gate = nn.Sequential(nn.Linear(16, 4), nn.PReLU(), nn.Linear(4, 16), nn.Sigmoid())
        self.head = nn.Sequential(
            nn.AvgPool2d(3, 2, 1, count_include_pad=False),
            nn.Conv2d(16, 16, 7, groups=16),
            nn.Flatten(),
            nn.Dropout(),
            nn.Linear(16, 32, bias=False),
            nn.BatchNorm1d(32),
        )

    def forward(self, x):
        x = self.stem((x - 0.5) / 0.5)
        y = self.body(x)
        gate = self.gate(functional.adaptive_avg_pool2d(y, 1).view(y.size(0), -1))
        return functional.normalize(self.head(x + y * gate.view(*y.shape[:2], 1, 1).expand_as(y)))


class Lraspp(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)

    def forward(self, x):
        return self.net(x)["out"]


# With the height and width of their inputs.
NETS = {
    "resnet18": (models.resnet18, 64, 64),
    "mobilenet_v2": (models.mobilenet_v2, 64, 64),
    "mobilenet_v3_small": (models.mobilenet_v3_small, 64, 64),
    "mobilenet_v3_large": (models.mobilenet_v3_large, 64, 64),
    "shufflenet_v2": (models.shufflenet_v2_x1_0, 64, 64),
    "efficientnet_b0": (models.efficientnet_b0, 64, 64),
    "squeezenet": (models.squeezenet1_1, 64, 64),
    "densenet121": (models.densenet121, 64, 64),
    "lraspp": (Lraspp, 65, 80),
    "unet": (UNet, 45, 50),
    "yolo_neck": (YoloNeck, 32, 48),
    "face": (FaceNet, 28, 28),
}


def randomised(net, x):
    """Its statistics are near those of its own blobs, so that the signal neither dies nor explodes on its way."""
    norms = [each for each in net.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]
    with torch.no_grad():
        for norm in norms:
            norm.momentum = 1
            norm.weight.uniform_(0.5, 1.2)
            norm.bias.normal_(0, 0.2)
        for each in net.modules():
            if isinstance(each, nn.PReLU):
                each.weight.uniform_(0.05, 0.5)
        net.train()(torch.randn(8, *x.shape[1:]))
        for norm in norms:
            norm.running_mean += 0.05 * torch.randn_like(norm.running_mean)
            norm.running_var.add_(0.05).mul_(torch.empty_like(norm.running_var).uniform_(0.9, 1.4))
    return net.eval()


def export(make, height, width, path, **settings):
    """Writes the net as ONNX. Gives an input, and PyTorch's outputs for it by their names in the file."""
    torch.manual_seed(0)
    x = torch.randn(1, 3, height, width)
    net = randomised(make(), x)
    with torch.no_grad():
        results = net(x)
    results = results if isinstance(results, tuple) else (results,)
    outputs = {f"output{number}": result.numpy() for number, result in enumerate(results)}
    torch.onnx.export(net, (x,), path, input_names=["input"], output_names=list(outputs), verbose=False, **settings)
    return x.numpy(), outputs
