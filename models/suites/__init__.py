"""Every named workload, and a workload for any other name. Libraries are imported only when a model is built."""

import pkgutil
from functools import partial

from models.settings import Settings
from models.suites import (
    dead_rows,
    gpu,
    head_families,
    heads,
    higher_order,
    huggingface,
    huggingface_any,
    layouts,
    losses,
    row_families,
    self_supervised,
    timm_models,
)
from models.task import Task, Workload

_HUGGING_FACE = (huggingface, heads, head_families, dead_rows, row_families, losses)
WORKLOADS = {
    workload.name: workload
    for module in (layouts, *_HUGGING_FACE, timm_models, self_supervised, higher_order, gpu)
    for workload in module.WORKLOADS
}
SUITES = ("huggingface", "timm", "layouts", "higher_order")
PERFORMANCE_GROUPS = ("target", "control", "overhead", "layouts", "higher_order")
ACCURACY_GROUPS = ("accuracy",)


def find(name: str) -> Workload:
    """Never fails: a name that means nothing is found out when it is built, and becomes a row like any crash."""
    if name in WORKLOADS:
        return WORKLOADS[name]
    prefix, colon, rest = name.partition(":")
    if prefix == "timm" or name.startswith("timm/"):
        return Workload(name, "timm", "extra", partial(timm_models.classifier, rest or name.removeprefix("timm/")))
    if prefix == "hf":
        return Workload(name, "huggingface", "extra", partial(huggingface_any.any_model, rest))
    return Workload(name, "", "extra", partial(_imported if colon else _from_either_library, name))


def _imported(name: str, settings: Settings) -> Task:
    return pkgutil.resolve_name(name)(settings)


def _from_either_library(name: str, settings: Settings) -> Task:
    if timm_models.exists(name):
        return timm_models.classifier(name, settings)
    return huggingface_any.any_model(name, settings)
