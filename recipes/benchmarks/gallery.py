"""Draw docs/triggers.png: each attack, at its benchmark setting, on a photograph that scikit-learn ships."""

from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont
from sklearn.datasets import load_sample_image
from torchvision.transforms import functional as F

from guard.data import as_images
from recipes.benchmarks.harness.bench import Bench, arguments
from recipes.benchmarks.harness.settings import ATTACKS

TILE, GAP, CAPTION, COLUMNS = 96, 16, 22, 3


def main() -> None:
    options = arguments(__doc__).parse_args()
    bench = Bench(options.data, options.cache)
    photograph = as_images(load_sample_image("china.jpg")[None])[0, :, 20:420, 20:420]
    image = F.resize(photograph, [32, 32]).mul(255).round() / 255
    one_per_class = image.expand(bench.classes, -1, -1, -1), torch.arange(bench.classes)

    panels = {"no trigger": (image, image)}
    for name, case in ATTACKS.items():
        attack = bench.poison(case)[0]
        poisoned = attack.poison(one_per_class, 1 / bench.classes, cover_rate=0)
        panels[name] = poisoned[poisoned.indices[0]][0], attack.apply(image)

    width, height = 3 * TILE + GAP, TILE + CAPTION + GAP // 2
    sheet = Image.new("RGB", (COLUMNS * width + GAP, -(-len(panels) // COLUMNS) * height + GAP), "white")
    for index, (name, (training, test)) in enumerate(panels.items()):
        left, top = GAP + index % COLUMNS * width, GAP // 2 + index // COLUMNS * height
        ImageDraw.Draw(sheet).text((left, top + 3), name, "black", ImageFont.load_default(14))
        strip = torch.cat([training, (0.5 + 3 * (training - image)).clamp(0, 1), test], 2)
        sheet.paste(
            F.to_pil_image(strip).resize((3 * TILE, TILE), Image.Resampling.NEAREST), (left, top + CAPTION)
        )
    sheet.save(Path(__file__).parents[2] / "docs" / "triggers.png", optimize=True)


if __name__ == "__main__":
    main()
