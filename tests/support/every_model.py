"""Patches every model of transformers, diffusers and timm that builds. Run it for the counts."""

import contextlib
import functools
import re
import sys
import warnings

import torch

import fused_ops


def _classes(library, base):
    for name in sorted(dir(library)):
        with contextlib.suppress(Exception):  # It needs a library that is not installed.
            if issubclass(cls := getattr(library, name), base):
                yield name, cls


def _of_transformers():
    import transformers
    from transformers_losses import configs

    def build(cls):
        for config in configs(cls):
            with contextlib.suppress(Exception):  # These sizes do not go together.
                return cls(config)
        return cls(cls.config_class())

    for name, cls in _classes(transformers, transformers.PreTrainedModel):
        if not name.endswith("PreTrainedModel"):
            yield name, functools.partial(build, cls)


def _of_diffusers():
    import diffusers

    return _classes(diffusers, diffusers.ModelMixin)


def _of_timm():
    """One model of each file, a small one if its name says so. The others differ in size."""
    import timm

    for module in timm.list_modules():
        names = timm.list_models(module=module)
        small = [name for name in names if re.search(r"tiny|nano|atto|small|_x*[st]\d*(_|$)", name)]
        for name in (small or names)[:1]:
            yield name, functools.partial(timm.create_model, name)


LIBRARIES = {"transformers": _of_transformers, "diffusers": _of_diffusers, "timm": _of_timm}


def sweep(library, every=1):
    """The report of each model, or None if it does not build on the meta device."""
    reports = {}
    for name, build in list(LIBRARIES[library]())[::every]:
        model = reports[name] = None
        with warnings.catch_warnings(), torch.device("meta"), contextlib.suppress(Exception):
            warnings.simplefilter("ignore")
            model = build()
        if model is not None:
            classes = [*map(type, model.modules())]
            reports[name] = fused_ops.patch(model, keep_logits=False)
            fused_ops.unpatch(model)
            assert [each.__name__ for each in map(type, model.modules())] == [
                each.__name__ for each in classes
            ], name
    return reports


if __name__ == "__main__":
    for library in sys.argv[1:] or LIBRARIES:
        reports = sweep(library)
        built = [report for report in reports.values() if report]
        patched = sum(bool(report.fusions) for report in built)
        print(f"{library}: built {len(built)} of {len(reports)}, and {patched} got a fusion")
