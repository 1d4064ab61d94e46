"""Prompts that are cut from the model's own response to noise."""

import math
from abc import abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from guard.detect.families.base import Family, Shape, register
from guard.detect.templates import Grid, Templates


class Templated(Family):
    """A family that is cut from a model's templates. A prompt is every cell, as ``Grid.paint`` takes them."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.grid = Grid(shape)

    @property
    def length(self) -> int:
        return math.prod(self.grid.cells)

    @abstractmethod
    def suggest(self, templates: Templates) -> Tensor:
        """Cut prompts from the templates. ``sample`` cuts them from random ones."""

    def sample(self, count: int, random: torch.Generator) -> Tensor:
        noise = torch.randn(count, *self.grid.cells, generator=random)
        return self.suggest(Templates(noise.sign(), noise.square().mean(1), torch.ones(())))[:count]

    def stride(self, prompt: Tensor) -> Tensor:
        return torch.zeros_like(prompt)

    def apply(self, prompts: Tensor, images: Tensor) -> Tensor:
        return self.grid.paint(prompts.view(-1, *self.grid.cells), images)


@register("stamp")
class Stamps(Templated):
    """An opaque piece of a class's template."""

    description = "stamps cut from the model's response to noise"

    def suggest(self, templates: Templates) -> Tensor:
        side, count = round(self.grid.scaled(8)), round(self.grid.scaled(6) ** 2)
        return torch.cat([templates.square(side), templates.brightest(count, 3)]).flatten(1)


@register("veil")
class Veils(Templated):
    """A class's template, faintly over the whole image or less faintly over its brightest eighth."""

    description = "veils made of the model's response to noise"

    def suggest(self, templates: Templates) -> Tensor:
        eighth = math.prod(self.grid.cells[1:]) // 8
        return torch.cat([0.06 * templates.signs, 0.3 * templates.brightest(eighth, 5)]).flatten(1)


@register("fringe")
class Fringes(Templated):
    """A class's template in places that honest features seldom use: the edge, or what others ignore."""

    description = "marks where the model seldom looks"

    def suggest(self, templates: Templates) -> Tensor:
        width, count = round(self.grid.scaled(2)), round(self.grid.scaled(8) ** 2)
        frame = templates.signs / 2
        frame[..., width:-width, width:-width] = 0
        aside = replace(templates, energy=templates.energy / templates.attention)
        return torch.cat([frame, aside.brightest(count, 3)]).flatten(1)
