"""The tables of single scans."""

from typing import Any

from recipes.benchmarks.tables.markdown import Rows, markdown, percent
from recipes.benchmarks.tables.zoo import FLAGGED, OUTCOMES, PASSED


def real_models(rows: Rows) -> str:
    def line(name: str, row: Rows) -> list[Any]:
        found = "–" if row["target"] is None else row["target"]
        wrong = row["outcome"] != (FLAGGED if "targets" in row else PASSED)
        return [
            f"`{name}`",
            *(percent(row.get(key)) for key in ("accuracy", "target_accuracy", "attack_success")),
            f"**{row['outcome']}**" if wrong else row["outcome"],
            f"{found} ({', '.join(map(str, row.get('targets', '–')))})",
            f"{row['p_value']:.3f}",
            f"{row['queries']:,}",
            f"{row['cpu_minutes']:.1f}",
            f"{row['added_mib']:,.0f}" if "added_mib" in row else "–",
        ]

    header = "Model|Accuracy|Target class|ASR|Verdict|Target (true)|p|Queries|Minutes|MiB added"
    return markdown(header, (line(*item) for item in rows.items()))


def forms(rows: Rows) -> str:
    models = list(rows.values())
    clean, bad = ([row for row in models if ("kinds" in row) == kind] for kind in (False, True))

    def line(form: str) -> list[Any]:
        return [
            form,
            f"{sum(row[form]['outcome'] == row['logits']['outcome'] for row in models)} of {len(models)}",
            *(
                " / ".join(str(sum(r[form]["outcome"] == each for r in some)) for each in OUTCOMES)
                for some in (bad, clean)
            ),
            sum(row[form]["outcome"] == FLAGGED != row["logits"]["outcome"] for row in clean),
            f"{max(row[form]['queries'] for row in models):,}",
        ]

    header = "Form|As the logits' verdict|Backdoored|Clean|Further clean flagged|Most queries"
    return markdown(header, (line(form) for form, value in models[0].items() if isinstance(value, dict)))


TABLES = {"real_models": real_models, "forms": forms}
