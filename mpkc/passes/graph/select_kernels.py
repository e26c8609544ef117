"""Gives a finished Graph the kernels that a bucket's StepConfig names, on the same weights and KV caches."""

from dataclasses import replace

from mpkc._runtime import MAX_OPERANDS
from mpkc.ir.formula import substitute, tensors_of
from mpkc.ir.graph import Graph
from mpkc.ir.operator import Operator
from mpkc.ir.plan import StepConfig
from mpkc.ir.rewrite import map_values
from mpkc.ir.values import Activation, Constant
from mpkc.ops.all_reduce import Put, RankSum
from mpkc.ops.attention import Attention
from mpkc.ops.chunked_scan import ChunkedScan
from mpkc.ops.drafting import Discard, LoadFeatures, StoreFeatures
from mpkc.ops.elementwise import Elementwise, Input, Output
from mpkc.ops.experts import ExpertDown, ExpertUp
from mpkc.ops.generated import ExpressionOperator, Generated
from mpkc.ops.generic_forms import generic_elementwise, generic_norm
from mpkc.ops.head_linear import HeadLinear
from mpkc.ops.large_attention import LargeAttention
from mpkc.ops.linear import Linear
from mpkc.ops.norm import InputNorm, Norm
from mpkc.ops.prefill_attention import Append, MergeAttention, PrefillAttention
from mpkc.ops.prefill_epilogue import CarriedAppend, CarriedNorm, MatmulEnd
from mpkc.ops.prefill_experts import MoeCombine, MoeDispatch, PrefillExpertDown, PrefillExpertUp
from mpkc.ops.prefill_linear import PrefillLinear, StreamKLinear, StreamKSum, rounds_of, weight_tiles_of
from mpkc.ops.prefill_rows import Gather, PrefillElementwise, PrefillEmbed, PrefillNorm, PrefillOperator
from mpkc.ops.routing import Route
from mpkc.ops.row_attention import LargeAppend, LargeHeads
from mpkc.ops.scan import Scan
from mpkc.ops.tokens import Embed, Publish
from mpkc.passes.graph.choose_matmuls import MatmulChooser
from mpkc.passes.graph.poll_inputs import poll_inputs

ROW_FORMS: dict[type[Operator], type[PrefillOperator]] = {
    Embed: PrefillEmbed,
    Norm: PrefillNorm,
    Elementwise: PrefillElementwise,
}


def select_kernels(graph: Graph, config: StepConfig, chooser: MatmulChooser) -> Graph:
    graph = graph.with_operators(part for operator in graph.operators for part in _on_row_cache(operator, chooser))
    if config.kernels == "prefill":
        graph = _PrefillKernels(graph, config.rows, chooser).select()
    elif graph.is_decoder:
        graph = graph.with_operators(map(_as_generic, graph.operators))
    return poll_inputs(graph) if config.sync == "polling" else graph


def _on_row_cache(operator: Operator, chooser: MatmulChooser) -> list[Operator]:
    if not isinstance(operator, LargeAttention):
        return [operator]
    queries, head_tasks = LargeAppend.queries_of(operator), max(chooser.target.workers // operator.kv_heads, 1)
    return [
        LargeAppend(operator.name, queries, operator),
        LargeHeads(operator.name, operator.output, operator, queries, head_tasks),
    ]


def _as_generic(operator: Operator) -> Operator:
    """A generic task can poll its inputs. It serves all decode steps, so that their results have the same bits."""
    if type(operator) is Norm:
        return generic_norm(operator)
    return generic_elementwise(operator) if type(operator) is Elementwise else operator


def _in_panels(value: Activation | Constant) -> Activation | Constant:
    if isinstance(value, Activation) and (value.element, value.layout) == ("model", "row_major"):
        return replace(value, layout="panels")
    return value


class _PrefillKernels:
    def __init__(self, graph: Graph, rows: int, chooser: MatmulChooser) -> None:
        self.graph, self.rows, self.chooser = graph, rows, chooser
        self.users = graph.users()
        self.producers: dict[Activation, Operator] = {}  # These are the new operators, in program order.
        self.normalised: dict[tuple[Activation, InputNorm], Activation] = {}
        self.appends: dict[Activation, CarriedAppend] = {}  # The key is the attention's output.

    def select(self) -> Graph:
        for operator in self.graph.operators:
            match operator:
                case ExpertUp():
                    self._add_expert_up(operator)
                case ExpertDown():
                    self._add_expert_down(operator)
                case Linear():
                    self._add_linear(operator)
                case Attention():
                    self._add_attention(operator)
                case Discard() if operator.output in self.producers:
                    pass
                case Put():
                    self._add(replace(operator, matmul=self.producers[operator.matmul.output]))
                case RankSum():
                    put = self.producers[operator.put.output]
                    assert isinstance(put, Put)
                    self._add(replace(operator, put=put))
                case Scan() if chunked := ChunkedScan.of(operator):
                    self._add(chunked)
                case Generated():
                    self._add(operator.for_prefill())
                case HeadLinear() | LargeAppend() | LargeHeads() | LoadFeatures() | StoreFeatures():
                    self._add(replace(operator, is_prefill=True))
                case ExpressionOperator() | Publish() | Input() | Output():
                    self._add(replace(operator, is_prefill=True))
                case _:
                    # `Graph.verify` refuses an operator with no prefill form, unless its kernel takes either layout.
                    self._add(ROW_FORMS[type(operator)].of(operator) if type(operator) in ROW_FORMS else operator)
        return self.graph.with_operators(map_values(operator, _in_panels) for operator in self.producers.values())

    def _add(self, operator: Operator) -> Activation:
        self.producers[operator.output] = operator
        return operator.output

    def _without_norm(self, linear: Linear) -> Activation:
        """Returns the linear's normalised input. With many tokens, a pass costs less than a norm in every task."""
        source, norm = linear.input, linear.norm
        if not norm:
            return source
        if (source, norm) not in self.normalised:
            output = Activation(f"{linear.output.name}.input", source.width)
            self._add(PrefillNorm(linear.name, output, norm.formula, source, norm.epsilon, bool(norm.bias)))
            self.normalised[source, norm] = output
        return self.normalised[source, norm]

    def _carried_norm(self, linear: Linear) -> CarriedNorm | None:
        """Lets the matmul that computes the linear's input start its norm, if that saves the norm's own pass."""
        source, norm = linear.input, linear.norm
        producer = self.producers[source]
        if not norm or norm.bias or not isinstance(producer, MatmulEnd):
            return None
        if producer.starts:
            return producer.starts if producer.starts.norm == norm else None
        sharers = [
            user
            for user in self.users[source]
            if isinstance(user, Linear) and (user.input, user.norm) == (source, norm)
        ]
        is_read = len(sharers) < len(self.users[source]) or any(source in tensors_of(user.formula) for user in sharers)
        starter = replace(producer, starts=CarriedNorm.of(source, norm, producer.column_granule))
        needs_pass = any(isinstance(user, ExpertUp) or user.argmax for user in sharers)
        if needs_pass or not is_read or len(starter.operands()) > MAX_OPERANDS:
            return None
        self._add(starter)
        return starter.starts

    def _carried_append(self, linear: Linear) -> CarriedAppend | None:
        attention, *others = self.users[linear.output]
        if others or not isinstance(attention, Attention) or not CarriedAppend.suits(attention):
            return None
        attention = replace(attention, projections=(replace(linear.output, element="none"),))
        self.appends[attention.output] = CarriedAppend(attention, _queries_of(attention))
        return self.appends[attention.output]

    def _add_linear(self, linear: Linear) -> None:
        finishes, appends = self._carried_norm(linear), self._carried_append(linear)
        if not finishes:
            linear = replace(linear, input=self._without_norm(linear), norm=None)
        if appends:
            linear = replace(linear, output=appends.attention.projections[0])
        if linear.argmax:
            gathered = {
                value: self._add(Gather(linear.name, Activation(f"{value.name}.gathered", value.width), value))
                for value in linear.inputs()
            }
            formula = substitute(linear.formula, dict(gathered.items()))
            linear = replace(linear, input=gathered[linear.input], formula=formula)
        method = self.chooser.method(linear, self.rows, appends.attention.head_dim if appends else 0)
        common = {"finishes": finishes, "appends": appends, "tile_tokens": method.tile_tokens}
        if not method.quota:
            self._add(PrefillLinear.of(linear, granule=method.granule, **common))
            return
        rounds = weight_tiles_of(linear) * rounds_of(linear)
        partial_sums = Activation(f"{linear.output.name}.partial", rounds, element="fp32", layout="private")
        total = StreamKSum.of(linear, partial_sums=partial_sums, quota=method.quota, **common)
        self._add(StreamKLinear(linear.name, partial_sums, total))
        self._add(total)

    def _add_attention(self, attention: Attention) -> None:
        name, output = attention.name, attention.output
        if appends := self.appends.get(output):
            attention, queries = appends.attention, appends.queries
        else:
            queries = self._add(Append(name, _queries_of(attention), attention))
        if isinstance(user := self.users[output][0], Discard):
            self._add(replace(user, input=queries))
            return
        partials = Activation(f"{output.name}.partial", attention.kv_heads, element="fp32", layout="private")
        blocks = PrefillAttention.of(attention, queries=queries, partials=partials)
        self._add(blocks)
        self._add(MergeAttention(name, Activation(f"{output.name}.merged", output.width, element="none"), blocks))

    def _add_expert_up(self, up: ExpertUp) -> None:
        source, tile_tokens = self._without_norm(up), self.chooser.expert_tile_tokens(up, self.rows)
        route = self._add(Route.of(up.name, up.logits, up.router, is_prefill=True))
        tokens = Activation(f"{up.output.name}.sorted", source.width, layout="by_expert")
        places = Activation(f"{up.output.name}.places", up.router.chosen, element="int32")
        self._add(MoeDispatch(up.name, tokens, source, route, places, up.router, tile_tokens))
        output = replace(up.output, layout="by_expert")
        self._add(
            PrefillExpertUp.of(
                up, output=output, input=tokens, norm=None, logits=route, ahead=None, tile_tokens=tile_tokens
            )
        )

    def _add_expert_down(self, down: ExpertDown) -> None:
        up = self.producers[replace(down.input, layout="by_expert")]
        assert isinstance(up, PrefillExpertUp)
        dispatch = self.producers[up.input]
        assert isinstance(dispatch, MoeDispatch)
        terms = self._add(PrefillExpertDown.before_combining(down, up.output, dispatch.route, up.tile_tokens))
        route, places = dispatch.route, dispatch.places
        self._add(
            MoeCombine(
                down.name, down.output, down.formula, terms=terms, route=route, places=places, router=down.router
            )
        )


def _queries_of(attention: Attention) -> Activation:
    return Activation(f"{attention.output.name}.queries", attention.kv_heads * attention.group * attention.padded_dim)
