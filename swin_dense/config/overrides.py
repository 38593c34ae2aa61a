"""Which config keys the user set. Only the others, inherited from a recipe, may be adjusted.

A recipe is a packaged or upstream config. A copy of one, under the same file name, is compared with
it assignment by assignment.
"""

import ast
import contextlib
import importlib.util
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from mmengine import Config

from ..errors import InputError
from ..utils.containers import flatten_config

_PACKAGE_DIR = Path(__file__).parents[1]
# A wheel has the configs inside the package, and a checkout beside it.
PACKAGED_CONFIG_DIR = (
    _PACKAGE_DIR if (_PACKAGE_DIR / "configs").is_dir() else _PACKAGE_DIR.parent
) / "configs"

_DATASET_KEY = re.compile(r"^model\..*\.(class_weight|ignore_index)$|^train_dataloader.*\.classes$")
_ADJUSTED_KEY = re.compile(
    r"(^(train_cfg|param_scheduler)\b.*|\.(lr|num_workers|checkpoint\.interval|max_per_img|nms_pre"
    r"|scales|octave_base_scale|class_weight|ignore_index|dataset\.metainfo\.classes))"
    r"(?<!\.type)$"
)
# The adjusted keys that packaged configs assign. Any other value is an edit in a user's checkout.
_RELEASED_VALUES = {
    "cascade_mask_rcnn_swin_t_3x.py": {
        "model.train_cfg.rpn_proposal.max_per_img": "2000",
        "param_scheduler.0.end": "500",
    },
    "points.py": {
        "default_hooks.checkpoint.interval": "2000",
        "optim_wrapper.optimizer.lr": "0.001",
        "param_scheduler": "[dict(type='CosineAnnealingLR', eta_min=5e-05, by_epoch=False, "
        "begin=0, end=100000)]",
        "test_dataloader.num_workers": "0",
        "train_cfg.max_iters": "100000",
        "train_cfg.val_interval": "2000",
        "train_dataloader.num_workers": "2",
        "val_dataloader.num_workers": "0",
    },
    "upernet_swinv2_t_w16.py": {"optim_wrapper.optimizer.lr": "4e-05"},
}

# A dotted key and the source of its value. A leading "*" stands for a variable.
_Assignment = tuple[str, str]


@dataclass(frozen=True)
class UserOverrides:
    """The dotted keys that the user set."""

    keys: frozenset[str] = frozenset()  # "" stands for all keys
    recipe: Config | None = None  # the config without the user's settings, if there are both

    @classmethod
    def from_config(cls, config: Config, cfg_options: Iterable[str] = ()) -> "UserOverrides":
        """Find the user's keys in `config`, which is as loaded, with `cfg_options` applied."""
        keys, path = set(cfg_options), Path(config.filename).resolve()
        if not (recipes := _find_recipes(path, keys)):
            return cls(frozenset([""]))
        if recipes == [str(path)] and not keys:
            return cls()
        recipe = Config.fromstring(f"_base_ = {recipes!a}", ".py")
        inherited, values = flatten_config(recipe.to_dict()), flatten_config(config.to_dict())
        # Use both methods: the assignments miss computed keys, and the values miss keys that are
        # assigned their inherited value.
        suffixes = tuple(key[1:] for key in keys if key.startswith("*"))
        keys.update(
            key
            for key, value in values.items()
            if (inherited.get(key, ...) != value and "_scope_" not in key)
            or (key.endswith(suffixes) and _ADJUSTED_KEY.search(key))
        )
        return cls(frozenset(keys), recipe)

    def is_overridden(self, *keys: str) -> bool:
        """Return whether the user set one of `keys`, a key below it, or a key above it."""
        pairs = ((f"{key}.", f"{user_key}.".lstrip(".")) for key in keys for user_key in self.keys)
        return any(key.startswith(user_key) or user_key.startswith(key) for key, user_key in pairs)


@contextlib.contextmanager
def protect_user_overrides(
    config: Config, user_overrides: UserOverrides, data_root: Path
) -> Iterator[None]:
    """Raise `InputError` if the block, which adapts `config` to a dataset, changes a user's key."""
    protected = {
        key: value
        for key, value in flatten_config(config.to_dict()).items()
        if _DATASET_KEY.search(key) and user_overrides.is_overridden(key)
    }
    yield
    values = flatten_config(config.to_dict())
    for key in (key for key in protected if values.get(key) != protected[key]):
        raise InputError(
            f"{config.filename} sets {key}={protected[key]!r:.200}, which does not fit "
            f"{data_root}: that needs {values.get(key)!r:.200}. Correct the setting, or remove it."
        )


def _find_recipes(path: Path, user_keys: set[str]) -> list[str]:
    """Return the recipes that `path` copies or inherits from, and add its edits to `user_keys`."""
    bases, assignments = _parse_config(path)
    recipes = [
        recipe
        for base in bases
        for recipe in ([base] if "::" in base else _find_recipes(path.parent / base, user_keys))
    ]
    for original in _iter_namesakes(path.resolve()):
        original_bases, released = _parse_config(original)
        # A saved config has its recipe's name too, but no bases.
        if [Path(base).name for base in bases] == [Path(base).name for base in original_bases]:
            values = _RELEASED_VALUES.get(original.name, {})
            if original.is_relative_to(PACKAGED_CONFIG_DIR):
                released = {(k, v) for k, v in released if not _ADJUSTED_KEY.search(k)}
            assignments -= released.union(values.items())
            recipes = [str(original.resolve())]
            break
    user_keys.update(key for key, _ in assignments)
    return recipes


def _iter_namesakes(path: Path) -> Iterator[Path]:
    """Yield the packaged and upstream configs whose relative path `path` ends with."""
    candidates = [PACKAGED_CONFIG_DIR.joinpath(*path.parts[1:][-depth:]) for depth in (1, 2)]
    for spec in filter(None, map(importlib.util.find_spec, ("mmdet", "mmseg"))):
        directory = Path(str(spec.origin)).with_name(".mim") / "configs"
        candidates += [directory.joinpath(*path.parts[1:][-depth:]) for depth in (2, 3)]
    return filter(Path.is_file, candidates)


def _parse_config(path: Path) -> tuple[list[str], set[_Assignment]]:
    """Return the `_base_` of a config file and its assignments. YAML and JSON have neither."""
    bases, assignments = [], set[_Assignment]()
    for node in ast.walk(ast.parse(path.read_bytes() if path.suffix == ".py" else "")):
        match node:
            case ast.Assign([ast.Name("_base_")], value):
                bases = ast.literal_eval(value)
            case ast.Assign(targets, value):
                for target in targets:
                    assignments.update(_iter_assignments(target, value))
            case ast.AnnAssign(target, _, ast.expr() as value) | ast.AugAssign(target, _, value):
                assignments.update(_iter_assignments(target, value))
            case ast.Call(ast.Attribute(receiver, "update" | "merge"), arguments, keywords):
                for value in (*arguments, ast.Call(ast.Name("dict"), [], keywords)):
                    if _get_items(value) is not None:
                        assignments.update(_iter_leaves(_get_key(receiver), value))
            case ast.Call(ast.Name("setattr"), [receiver, name, value]):
                assignments.update(_iter_assignments(ast.Subscript(receiver, name), value))
    return [bases] if isinstance(bases, str) else bases, assignments


def _iter_assignments(target: ast.expr, value: ast.expr) -> Iterator[_Assignment]:
    if isinstance(target, ast.Tuple):
        for index, item in enumerate(target.elts):
            is_paired = isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts)
            yield from _iter_assignments(item, value.elts[index] if is_paired else value)  # type: ignore[attr-defined]
    elif (key := target.id if isinstance(target, ast.Name) else _get_key(target)) != "*":
        yield from _iter_leaves(key, value)


def _get_key(node: ast.expr) -> str:
    """Return the dotted key of an attribute or subscript chain, relative to `_base_` or "*"."""
    match node:
        case ast.Name("_base_"):
            return ""
        case ast.Attribute(parent, name) | ast.Subscript(parent, ast.Constant(name)):
            return f"{_get_key(parent)}.{name!s}".lstrip(".")
    return "*"


def _get_items(node: ast.expr) -> list[tuple[object, ast.expr]] | None:
    """Return the keys and values of a dict expression. A computed or unpacked key is None."""
    match node:
        case ast.Call(ast.Name("dict"), _, keywords):
            return [(keyword.arg, keyword.value) for keyword in keywords]
        case ast.Dict(keys, values):
            names = [key.value if isinstance(key, ast.Constant) else None for key in keys]
            return list(zip(names, values, strict=True))
    return None


def _iter_leaves(key: str, value: ast.expr) -> Iterator[_Assignment]:
    if (items := _get_items(value)) is not None:
        for name, item in items:
            yield from _iter_leaves(f"{key}.{name}".lstrip("."), item) if name else ()
    # A value that is read from the base stays inherited.
    elif not (source := ast.unparse(value)).lstrip("{").startswith("_base_."):
        yield key, source
