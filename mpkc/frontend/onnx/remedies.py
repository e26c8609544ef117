"""Says what a user can do about ONNX operators that mpkc lacks."""

import re
from collections.abc import Iterable

# The first pattern that matches an operator's name, with its domain, gives the remedy for it.
_REMEDIES = {
    r"(Q|Deq)uant|QLinear|Integer|QGemm|QAttention|QMoE|QOrdered|QEmbed|Bnb4|FpQ4|NBits": (
        "export the model without quantization"
    ),
    r"^com\.microsoft\.|^com\.ms\.|^Memcpy": "use the file from before ONNX Runtime's optimizer fused its operators",
    r"^(Loop|Scan)$|Sequence(At|Construct|Empty|Erase|Insert|Length|Map)|(To|From)Sequence": (
        "export by tracing, which unrolls loops and lists"
    ),
    r"^Random|^Bernoulli$|^Multinomial$": "draw the random numbers outside the model, and pass them as an input",
    r"^(?!ai\.onnx\.).*\.": "export custom operators as standard ONNX operators",
}
_OTHERWISE = "rewrite that part of the model with the operators in docs/operators.md, or export without it"


def remedy_for(operators: Iterable[str]) -> str:
    """Names the operators that each remedy is for, if they need different ones."""
    groups: dict[str, list[str]] = {}
    for operator in dict.fromkeys(operators):
        remedy = next((text for pattern, text in _REMEDIES.items() if re.search(pattern, operator)), _OTHERWISE)
        groups.setdefault(remedy, []).append(operator)
    if len(groups) == 1:
        return next(iter(groups))
    return "; ".join(f"for {', '.join(names)}, {remedy}" for remedy, names in groups.items())
