"""Draw docs/detection.png: detection against the budget and against the shadows, from zoo/results.json."""

from matplotlib import pyplot as plt
from sklearn.metrics import roc_auc_score

from recipes.benchmarks.tables.zoo import VARIED, ZOO, counted, joined


def main() -> None:
    everyone = joined()
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for panel, key, label in zip(panels, ("budgets", "shadows"), ("Queries", "Clean shadows"), strict=True):
        for rows, style, title in ((everyone[:VARIED], "o-", f"first {VARIED}"), (everyone, "s:", "all")):
            rows = counted(rows)
            scans = [row[key] | ({"20": row["guard"]} if key == "shadows" else {}) for row in rows]
            truth, steps = [row["group"] != "clean" for row in rows], sorted(scans[0], key=int)
            # More classes cost a few more queries, so stages are matched by their order.
            scans = [dict(zip(steps, map(scan.get, sorted(scan, key=int)), strict=True)) for scan in scans]
            curves = {"AUROC": [roc_auc_score(truth, [scan[s]["score"] for scan in scans]) for s in steps]}
            for name, kind in (("Backdoored flagged", True), ("Clean flagged", False)):
                chosen = [scan for scan, bad in zip(scans, truth, strict=True) if bad == kind]
                curves[name] = [sum(scan[s]["flagged"] for scan in chosen) / len(chosen) for s in steps]
            for colour, (name, values) in enumerate(curves.items()):
                panel.plot(
                    [*map(int, steps)], values, style, color=f"C{colour}", ms=4, label=f"{name}, {title}"
                )
        panel.set(xlabel=label, xlim=(0, None), ylim=(-0.03, 1.03))
        panel.xaxis.set_major_formatter("{x:,.0f}")
        panel.locator_params("x", nbins=4)
        panel.grid(alpha=0.3)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", fontsize="small")
    figure.savefig(ZOO.parent / "docs" / "detection.png", dpi=110)


if __name__ == "__main__":
    main()
