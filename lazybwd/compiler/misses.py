"""Puts a variant, and the miss that led to it, into words."""

from collections.abc import Sequence

from lazybwd.compiler.plan import Plan
from lazybwd.compiler.variant import Call, Variant
from lazybwd.core.layout import Layout
from lazybwd.core.records import RegionRecord
from lazybwd.core.signature import Signature, bits


def describe(plan: Plan, region: RegionRecord, variant: Variant, call: Call) -> None:
    """Fills in the variant's record."""
    signature, record, slots = variant.signature, variant.record, plan.traced.slots
    in_place = dict(signature.layouts)
    for slot in bits(signature.used, len(slots)):
        position = next((position for position in plan.parts[slot] if position in call.shapes), None)
        if position is not None:
            layout = in_place.get(position) or Layout.of(*call.shapes[position])
            record.tangents.append(f"{slots[slot].name(region.inputs)}: {layout.describe()}")
    record.unused_outputs = [slots[slot].name(region.inputs) for slot in bits(~signature.used, len(slots))]
    missing = [index for index in sorted(plan.traced.requires_grad) if not signature.wanted >> index & 1]
    record.no_gradient = [region.inputs[index] for index in missing if index < len(region.inputs)]
    record.operators_removed = call.pruned.operators_removed


def against_closest(
    plan: Plan, region: RegionRecord, signature: Signature, call: Call, earlier: Sequence[Variant]
) -> str:
    closest = min(earlier, key=lambda each: len(signature.differences(each.signature)))
    differences = signature.differences(closest.signature) or ["the sizes that it assumes"]
    lines = [
        f"lazybwd compiles another backward for {region.name} ({region.source}).",
        f"It differs from the closest earlier one in {', '.join(dict.fromkeys(differences))}.",
    ]
    names = {
        position: f"the tangent of {slot.name(region.inputs)}"
        for slot, positions in zip(plan.traced.slots, plan.parts)
        for position in positions
    }
    for position in sorted({*closest.shapes, *call.shapes}):
        expected, actual = closest.shapes.get(position), call.shapes.get(position)
        if expected != actual:
            name = names.get(position, f"saved tensor {position}")
            lines.append(f"  {name}: expected {_shape(expected)}, actual {_shape(actual)}")
    return "\n".join(lines)


def _shape(shape: tuple[tuple[int, ...], tuple[int, ...]] | None) -> str:
    return "none" if shape is None else f"size {shape[0]} and stride {shape[1]}"
