#include "src/graph/ports.h"

#include <algorithm>

#include "src/error.h"

namespace mpkc {
namespace {

[[noreturn]] void refuse_shape(const Tensor& tensor, const Shape& expected) {
  fail(MPKC_INVALID_ARGUMENT, "'", tensor.name, "' has the shape ", to_string(tensor.shape), ", and the model needs ",
       to_string(expected));
}

// A graph from torch.export is the model only at sizes that meet its guards.
void require_exported_for(const Tensor& tensor, const Shape& leading) {
  // Missing dimensions have size 1, and surplus ones count as part of the first that the model has.
  std::vector<double> sizes(std::max(kLeadingRank, 1), 1);
  for (size_t i = 0; i < leading.size(); ++i) {
    sizes[std::max<int>(int(sizes.size() + i) - int(leading.size()), 0)] *= leading[i];
  }
  if (const char* condition = broken_condition(sizes.data())) {
    fail(MPKC_INVALID_ARGUMENT, "'", tensor.name, "' has the shape ", to_string(tensor.shape),
         ", and the model was exported only for ", condition, "; export it again with an example of that size");
  }
}

// Returns the number of rows, if all tensors agree on their leading dimensions.
uint32_t count_rows(const Blob& blob, const std::vector<Tensor>& tensors) {
  const Shape& first = tensors[0].shape;
  const Shape leading(first.begin(), first.end() - std::min<size_t>(blob.ports[0].row_rank, first.size()));
  for (size_t i = 0; i < tensors.size(); ++i) {
    Shape expected = leading;
    expected.insert(expected.end(), blob.ports[i].row_shape, blob.ports[i].row_shape + blob.ports[i].row_rank);
    if (tensors[i].shape != expected) refuse_shape(tensors[i], expected);
  }
  uint64_t rows = 1;
  for (int64_t extent : leading) rows *= extent;
  if (rows > 1u << 30) fail(MPKC_INVALID_ARGUMENT, "one call takes 2^30 rows at most, not ", rows);
  if (rows) require_exported_for(tensors[0], leading);
  return rows;
}

// The graph that agrees with most of the first tensors is the one that the caller meant.
uint32_t choose_sizes(const Blob& blob, const std::vector<Tensor>& tensors) {
  size_t furthest = 0;
  std::vector<Shape> choices;
  for (uint32_t graph = 0; graph < blob.graphs.size(); ++graph) {
    const format::Shape* shape = &blob.shapes[graph * tensors.size()];
    const auto fits = [&](const Shape& sizes) {
      return std::equal(sizes.begin(), sizes.end(), shape->sizes, shape->sizes + shape->rank);
    };
    size_t i = 0;
    while (i < tensors.size() && fits(tensors[i].shape)) {
      ++i;
      ++shape;
    }
    if (i == tensors.size()) return graph;
    if (i > furthest) {
      furthest = i;
      choices.clear();
    }
    const Shape expected(shape->sizes, shape->sizes + shape->rank);
    if (i == furthest && !std::count(choices.begin(), choices.end(), expected)) choices.push_back(expected);
  }
  if (blob.ports[furthest].is_output) refuse_shape(tensors[furthest], choices[0]);
  std::string listed;
  for (const Shape& choice : choices) listed += (listed.empty() ? "" : " or ") + to_string(choice);
  fail(MPKC_INVALID_ARGUMENT, "'", tensors[furthest].name, "' has the shape ", to_string(tensors[furthest].shape),
       ", and the model was compiled for ", listed, "; --dim NAME=N,N compiles it for several sizes");
}

Element element_of(const Tensor& tensor, const format::Shape& shape) {
  const mpkc_kind kind = kind_of(shape);
  if (kind == MPKC_BOOL && !tensor.is_bool()) fail(MPKC_INVALID_ARGUMENT, "'", tensor.name, "' must be bool");
  const Element element = kind == MPKC_BOOL  ? Element::kBool
                          : kind == MPKC_INT ? tensor.integer_element()
                                             : tensor.element();
  const bool in_pieces = shape.element <= uint32_t(Element::kFp16);
  if (shape.element < format::kAnyFloat && (element != Element(shape.element) || (in_pieces && !tensor.is_aligned()))) {
    fail(MPKC_INVALID_ARGUMENT, "'", tensor.name, "' must have the type that was compiled, and be aligned to 16 bytes");
  }
  return element;
}

void require_apart(const std::vector<Tensor>& tensors, const std::vector<bool>& written) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Tensor& tensor = tensors[i];
    for (size_t j = 0; written[i] && j < tensors.size(); ++j) {
      const Tensor& other = tensors[j];
      if (tensor.data < other.data + other.bytes && other.data < tensor.data + tensor.bytes && i != j && tensor.size &&
          other.size) {
        fail(MPKC_INVALID_ARGUMENT, "the output '", tensor.name, "' shares memory with '", other.name, "'");
      }
    }
  }
}

}  // namespace

std::vector<Tensor> match_ports(const Blob& blob, const mpkc_named_tensor* tensors, size_t count) {
  if (count && !tensors) fail(MPKC_INVALID_ARGUMENT, "the list of tensors is null");
  std::vector<Tensor> list(tensors, tensors + count);
  auto next = list.begin();
  for (const format::Port& port : blob.ports) {
    const char* name = blob.text_at(port.name);
    const auto found = std::find_if(next, list.end(), [&](const Tensor& t) { return t.name == name; });
    if (found == list.end()) fail(MPKC_INVALID_ARGUMENT, "no tensor was given for '", name, "'");
    if (found != next) std::iter_swap(found, next);
    ++next;
  }
  if (next != list.end())
    fail(MPKC_INVALID_ARGUMENT, "'", next->name, "' is given twice, or the model has no such port");
  return list;
}

mpkc_kind kind_of(const format::Shape& shape) {
  if (shape.element == uint32_t(Element::kBool)) return MPKC_BOOL;
  return shape.element <= uint32_t(Element::kFp32) || shape.element == format::kAnyFloat ? MPKC_FLOAT : MPKC_INT;
}

Binding::Binding(const Blob& blob, const std::vector<Tensor>& tensors)
    : ports(tensors.size()), written(tensors.size()) {
  if (blob.is_general()) {
    graph = choose_sizes(blob, tensors);
    rows = blob.graphs[graph].rows;
  } else {
    rows = count_rows(blob, tensors);
    while (graph + 1 < blob.graphs.size() && blob.graphs[graph].rows < rows) ++graph;
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    const format::Shape* shape = blob.is_general() ? &blob.shapes[graph * tensors.size() + i] : nullptr;
    ports[i] = Port::of(tensors[i].data, shape ? element_of(tensors[i], *shape) : tensors[i].element());
    written[i] = blob.ports[i].is_output || (shape && shape->is_changed);
  }
  require_apart(tensors, written);
}

}  // namespace mpkc
