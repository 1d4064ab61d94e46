"""Compare the audit with two other filters, on the drawn backdoors of CIFAR-10.

cleanlab gets the features of guard's encoder, and activation clustering a convnet6 trained on the data. Both
have their defaults, and need the ``benchmarks`` extra. An error is poison kept, or an honest sample dropped.
"""

from functools import partial

import torch
from cleanlab.filter import find_label_issues
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from torch.nn import functional as F

import guard
from recipes.benchmarks import drawn
from recipes.benchmarks.baselines.art_filters import flag
from recipes.benchmarks.harness.audits import FOLDER, Sets, chosen, figures, fit_small, poisoned
from recipes.benchmarks.harness.bench import Row, arguments, record

NAME = "cifar10"


def run(sets: Sets, case: str) -> Row:
    backdoor, ours = (
        drawn.backdoor_of(sets, case),
        sets.remember(f"drawn/{case}", partial(drawn.run, sets, case)),
    )
    data, poison = poisoned(sets.train(NAME), backdoor.attack, backdoor.rate)
    images, labels, encoder = data.images / 255, data.labels.numpy(), sets.encoder_for(NAME)
    features = F.normalize(torch.cat([encoder(batch)["meaning"] for batch in images.split(64)])).numpy()
    beliefs = cross_val_predict(
        LogisticRegression(C=10, max_iter=300), features, labels, method="predict_proba"
    )
    model = fit_small(guard.Plain, data)
    dropped = {
        "cleanlab": find_label_issues(labels, beliefs, n_jobs=1).nonzero()[0].tolist(),
        "clustering": flag("activation_clustering", model.backbone, model.preprocess(images), data.labels, 0),
    }
    left_in = {name: int(poison.sum() - poison[ids].sum()) for name, ids in dropped.items()}
    errors = {name: [left_in[name], int((~poison[ids]).sum())] for name, ids in dropped.items()}
    found = ours["default"]
    lost = found["samples"] - found["poison"] - (found["kept"] - found["left_in"])
    plain = figures(model, sets.test(NAME), backdoor.attack)
    return {"kinds": ours["kinds"], "plain": plain, "guard": [found["left_in"], lost], **errors}


def main() -> None:
    options = arguments(__doc__, FOLDER).parse_args()
    sets = Sets(options.data, options.cache)
    for case in chosen(chosen(drawn.CASES, [NAME]), options.only):
        record("filters", case, sets.remember(f"filters/{case}", partial(run, sets, case)))


if __name__ == "__main__":
    main()
