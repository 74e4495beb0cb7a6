"""The mapping that a producer is given for a Megatron model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from weightsync._errors import InvalidError, MismatchError, UnsupportedError
from weightsync._tensors.shards import Rows, Shard, ShardMapping
from weightsync._tensors.values import Tensor
from weightsync.layouts._parts import sample
from weightsync.sources._megatron.checks import check_model
from weightsync.sources._megatron.config import Config, is_tied
from weightsync.sources._megatron.families import EMBEDDING, FAMILIES, HEAD, family_rules
from weightsync.sources._megatron.overlapped_gather import (
    check_all_can_gather,
    finish_gather,
    is_gather_pending,
)
from weightsync.sources._megatron.parameters import Parameters
from weightsync.sources._megatron.plan import Plan, check_names_differ, pieces_of, without_padding
from weightsync.sources._megatron.rules import Rule, Rules
from weightsync.sources._megatron.slices import Slice, slices_of
from weightsync.sources._megatron.unused_rules import check_rules_are_used
from weightsync.sources._megatron.wrappers import buffer_addresses, checked_chunks, wrapped_modules


class _Chunk:
    """One virtual pipeline stage, or else all of a rank's model."""

    def __init__(self, wrapped: Any, config: Config, rules: Mapping[str, Rule]) -> None:
        self.wrapped = wrapped
        self._model = wrapped_modules(wrapped)[-1]
        check_model(config, self._model)
        self.options = self._model.config
        self._config = config
        self._rules = Rules(rules, family_rules(config.family, self.options))
        self._parameters = Parameters(self._model)
        self._plan = Plan([], [])
        self.router_biases: list[str] = []
        """The checkpoint's names for them, as of the last `read`."""
        self.keys: set[str] = set()
        """All that a rule could match, as of the last `read`."""
        self._planned_outline: list[Any] | None = None
        self._viewed_table: object = None
        self._kept_rows: Rows | None = None

    def read(self) -> tuple[Plan, list[Tensor]]:
        tensors = self._parameters.read()
        if self._planned_outline is not self._parameters.outline:
            self._plan = self._make_plan(tensors)
            self._planned_outline = self._parameters.outline
        return self._plan, tensors

    def rows(self) -> Rows:
        plan, tensors = self.read()
        if self._viewed_table is not self._parameters.table:
            # Views take time to make, but one that is kept would stop an offload from freeing its
            # memory. Megatron's flat buffers are the exception, since it frees those in place.
            can_keep = plan.viewed_storages(tensors) <= buffer_addresses(self.wrapped)
            self._kept_rows = plan.rows(tensors) if can_keep else None
            self._viewed_table = self._parameters.table
        return self._kept_rows or plan.rows(tensors)

    def _make_plan(self, tensors: list[Tensor]) -> Plan:
        slices = list(slices_of(self._model, tensors))
        undescribed = self._undescribed(slices, tensors)
        self._check_are_left_out(undescribed)
        names = self._names_by_key(slices)
        pieces = [
            piece
            for part in slices
            if names[part.key]
            for piece in pieces_of(without_padding(part, self._config.vocabulary), names[part.key])
        ]
        if is_tied(self._model) and not self._config.ties_head:
            pieces += [piece._replace(name=HEAD) for piece in pieces if piece.name == EMBEDDING]
        own = self._parameters.names
        self.keys = {*names, *undescribed}
        self.router_biases = [p.name for p in pieces if own[p.parameter].endswith(".expert_bias")]
        return Plan(pieces, tensors)

    def _names_by_key(self, slices: list[Slice]) -> dict[str, list[str]]:
        found = {part.key: self._rules.names(part.key) for part in slices}
        if unknown := [key for key, names in found.items() if names is None]:
            raise UnsupportedError(
                f"there is no rule for Megatron's {sample(unknown)}; in rules=, give each its name "
                "in the checkpoint, or None to leave it out"
            )
        known = {key: names or [] for key, names in found.items()}
        check_names_differ(known)
        return known

    def _undescribed(self, slices: list[Slice], tensors: list[Tensor]) -> list[str]:
        described = {id(tensors[part.parameter]) for part in slices}
        return [
            name
            for name, tensor in zip(self._parameters.names, tensors, strict=True)
            if id(tensor) not in described and tensor.numel()
        ]

    def _check_are_left_out(self, names: list[str]) -> None:
        if missing := [name for name in names if self._rules.names(name) != []]:
            raise MismatchError(
                f"the model has {sample(missing)}, which its sharded_state_dict leaves out; if the "
                "engine does without them, give them None in rules="
            )


class MegatronSource(ShardMapping):
    """Maps the checkpoint's names to shards that are views of this rank's parameters."""

    def __init__(self, chunks: list[_Chunk], patterns: list[str]) -> None:
        self._chunks = chunks
        self._unchecked_patterns = patterns

    def _check_rules(self) -> None:
        if self._unchecked_patterns:
            for chunk in self._chunks:
                chunk.read()
            keys = {key for chunk in self._chunks for key in chunk.keys}
            check_rules_are_used(self._unchecked_patterns, keys, self._chunks[0].options)
            self._unchecked_patterns = []

    def _check_ranks(self, world_size: int) -> None:
        for chunk in self._chunks:
            check_all_can_gather(chunk.wrapped, world_size)

    def _current_rows(self, writable: bool) -> Rows:
        if writable:
            raise InvalidError(
                "a Megatron source cannot be written, since the optimiser's own copy of the "
                "weights would undo that; load a checkpoint instead"
            )
        self._check_rules()
        # Reading comes first, since it refuses freed memory, which a gather would write to.
        found = [chunk.rows() for chunk in self._chunks]
        for chunk in self._chunks:
            finish_gather(chunk.wrapped)
        rows = Rows([], [], [])
        for each in found:
            for column, more in zip(rows, each, strict=True):
                column.extend(more)
        return rows

    def _float32_names(self, dtype: str) -> list[str]:
        """Megatron makes a router's bias float32 at its first forward pass, if it is not yet."""
        for chunk in self._chunks:
            chunk.read()
        return [name for chunk in self._chunks for name in chunk.router_biases]

    def __getitem__(self, name: str) -> list[Shard]:
        # One rank alone may be looking, so this must make no collective call.
        if any(is_gather_pending(chunk.wrapped) for chunk in self._chunks):
            raise InvalidError(
                "with overlap_param_gather, the parameters may still lack the last step; publish "
                "the source itself, or first call start_param_sync(force_sync=True) on every rank"
            )
        found = (chunk.read() for chunk in self._chunks)
        if shards := [shard for plan, tensors in found for shard in plan.shards(name, tensors)]:
            return shards
        raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        return any(name in chunk.read()[0].pieces for chunk in self._chunks)

    def __iter__(self) -> Iterator[str]:
        self._check_rules()
        return iter({name: None for chunk in self._chunks for name in chunk.read()[0].pieces})

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return "<weightsync.sources.megatron>"


def megatron(model: Any, config: Any, *, rules: Mapping[str, Rule] | None = None) -> MegatronSource:
    """This rank's shards of a Megatron model, for `publish`, `register` and a driver.

    `model` may be wrapped, and may be the list of a rank's virtual pipeline stages. `config` is the
    checkpoint's config of transformers, or its dict. `rules` maps patterns of Megatron's keys to
    names in the checkpoint, or to None for what is left out, and comes before the built-in rules.

    Keep and reuse the result. It follows the parameters wherever they are moved or offloaded.
    """
    chunks, checkpoint = checked_chunks(model), Config(config)
    if rules is None and checkpoint.family not in FAMILIES:
        raise UnsupportedError(
            f"there are no rules for the model_type {checkpoint.family!r}, only for "
            f"{', '.join(FAMILIES)}; pass rules= with what differs from those, or {{}} for nothing"
        )
    own = {} if rules is None else rules
    return MegatronSource([_Chunk(chunk, checkpoint, own) for chunk in chunks], list(own))
