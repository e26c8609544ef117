// The module mpkc._runtime exports the blob's records and reader, the builder, and a loaded model.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "python/builder.h"
#include "python/gil.h"
#include "python/loaded_model.h"
#include "python/packing.h"
#include "src/artifact/blob.h"
#include "src/error.h"

namespace mpkc {
namespace {

template <class Record>
py::array_t<Record> as_array(const std::vector<Record>& records) {
  return py::array_t<Record>(records.size(), records.data());
}

py::dict read_blob(const std::string& path) {
  const Blob blob(path);
  return py::dict(
      "header"_a = as_array(std::vector{blob.header}), "model"_a = as_array(std::vector{blob.model}),
      "text"_a = as_array(std::vector<uint8_t>(blob.text.begin(), blob.text.end())), "ports"_a = as_array(blob.ports),
      "weights"_a = as_array(blob.weights), "buffers"_a = as_array(blob.buffers), "pieces"_a = as_array(blob.pieces),
      "operators"_a = as_array(blob.operators), "graphs"_a = as_array(blob.graphs), "tasks"_a = as_array(blob.tasks),
      "events"_a = as_array(blob.events), "shapes"_a = as_array(blob.shapes),
      "split"_a = as_array(std::vector(blob.split.ranks > 1, blob.split)), "slices"_a = as_array(blob.slices));
}

void define_format(py::module_& module) {
  PYBIND11_NUMPY_DTYPE(format::Header, magic, version, section_count, checksum, bytes, build_id, offsets, counts);
  PYBIND11_NUMPY_DTYPE(format::Model, is_decoder, follow_graphs, draft_graphs, move_graphs, element, compute_capability,
                       workers, loads_in_flight, max_context, vocabulary, stop_tokens);
  PYBIND11_NUMPY_DTYPE(format::Port, name, is_output, row_rank, row_shape);
  PYBIND11_NUMPY_DTYPE(format::Weight, name, element, codes, scale_columns, has_zeros, rows, columns, file_offset,
                       checksum, mean, deviation);
  PYBIND11_NUMPY_DTYPE(format::Buffer, kind, codes, scale_columns, columns, bytes);
  PYBIND11_NUMPY_DTYPE(format::Piece, weight, buffer, transposed, gap, start, count, destination, step);
  PYBIND11_NUMPY_DTYPE(format::Operator, name, kind, variant, operands);
  PYBIND11_NUMPY_DTYPE(format::Graph, rows, task_count, event_count, empty_task_count, pairs, direct_pairs);
  PYBIND11_NUMPY_DTYPE(format::Task, operator_index, tile, row, rows, column, columns, wait_event, trigger_event,
                       worker);
  PYBIND11_NUMPY_DTYPE(format::Event, trigger_count, first_task, last_task);
  PYBIND11_NUMPY_DTYPE(format::Shape, element, is_changed, rank, sizes);
  PYBIND11_NUMPY_DTYPE(format::Split, ranks, head_rows);
  PYBIND11_NUMPY_DTYPE(format::Slice, rank, column, columns);
  module.attr("HEADER") = py::dtype::of<format::Header>();
  // The entries are in the order of format::Section.
  module.attr("SECTIONS") =
      py::dict("model"_a = py::dtype::of<format::Model>(), "text"_a = py::dtype::of<uint8_t>(),
               "ports"_a = py::dtype::of<format::Port>(), "weights"_a = py::dtype::of<format::Weight>(),
               "buffers"_a = py::dtype::of<format::Buffer>(), "pieces"_a = py::dtype::of<format::Piece>(),
               "operators"_a = py::dtype::of<format::Operator>(), "graphs"_a = py::dtype::of<format::Graph>(),
               "tasks"_a = py::dtype::of<format::Task>(), "events"_a = py::dtype::of<format::Event>(),
               "shapes"_a = py::dtype::of<format::Shape>(), "split"_a = py::dtype::of<format::Split>(),
               "slices"_a = py::dtype::of<format::Slice>());
  module.attr("BUFFER_KINDS") =
      py::dict("activation"_a = +format::kActivation, "cache"_a = +format::kCache, "matrix"_a = +format::kMatrix,
               "vector"_a = +format::kVector, "table"_a = +format::kTable, "counts"_a = +format::kCounts,
               "port"_a = +format::kPort, "borrowed"_a = +format::kBorrowed, "symmetric"_a = +format::kSymmetric,
               "packed"_a = +format::kPacked, "polled"_a = +format::kPolled, "state"_a = +format::kState,
               "window_cache"_a = +format::kWindowCache);
  module.attr("ELEMENTS") = py::dict("bf16"_a = uint32_t(Element::kBf16), "fp16"_a = uint32_t(Element::kFp16),
                                     "fp32"_a = uint32_t(Element::kFp32), "int32"_a = uint32_t(Element::kInt32),
                                     "int64"_a = uint32_t(Element::kInt64), "bool"_a = uint32_t(Element::kBool),
                                     "float"_a = format::kAnyFloat, "int"_a = format::kAnyInt);
  module.attr("MAGIC") = py::bytes(format::kMagic);
  module.attr("FORMAT_VERSION") = format::kVersion;
  module.attr("CHECKSUM_START") = format::kChecksumStart;
  module.attr("NONE") = kNone;
  module.attr("MAX_ROWS") = kMaxRows;
  module.attr("MAX_REQUESTS") = kMaxRequests;
  module.attr("MAX_PREFILL_TOKENS") = kMaxPrefillTokens;
  module.attr("MAX_EXPERTS") = kMaxExperts;
  module.attr("MAX_CHOSEN") = kMaxChosen;
  module.attr("MAX_RANKS") = kMaxRanks;
  module.attr("PANEL_ROWS") = kPanelRows;
  module.attr("PANEL_COLUMNS") = kPanelColumns;
  module.attr("MAX_WORKERS") = kMaxWorkers;
  module.attr("MAX_ROW_RANK") = format::kMaxRowRank;
  module.attr("MAX_RANK") = format::kMaxRank;
  module.attr("MAX_GRAPHS") = kMaxGraphs;
  module.attr("MAX_OPERANDS") = kMaxOperands;
  module.attr("MAX_PORTS") = kMaxPorts;
  module.attr("MAX_STOP_TOKENS") = kMaxStopTokens;
  module.attr("KV_PAGE_POSITIONS") = kKvPagePositions;
  module.attr("MAX_RING_PAGES") = kMaxRingStages;
  module.attr("UNIT_COLUMNS") = kUnitColumns;
  module.attr("PACKED_UNIT_BYTES") = sizeof(PackedUnit);
  module.attr("MAX_ESCAPES") = PackedUnit::kMaxEscapes;
  module.def("quantised_group_bytes",
             [](int codes, int scale_columns, int k) { return quantised_group_bytes(Codes(codes), scale_columns, k); });
  module.def("read_blob", read_blob);
  module.def("layout_checksum", [](const std::string& path) { return Blob(path).layout_checksum(); });
  module.def("checksum", [](const py::array_t<uint8_t, py::array::c_style>& bytes, uint64_t offset) {
    return format::checksum(bytes.data(), bytes.size(), offset);
  });
}

}  // namespace
}  // namespace mpkc

PYBIND11_MODULE(_runtime, module) {
  using namespace mpkc;
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      const py::object type = py::module_::import("mpkc.errors").attr("for_status")(int(error.status));
      PyErr_SetObject(type.ptr(), py::bytes(error.what()).attr("decode")("utf-8", "replace").ptr());
    }
  });
  install_exit_handlers();
  define_format(module);
  PYBIND11_NUMPY_DTYPE(mpkc_task_times, begun, ready, ended, load_begun, load_ended, worker);
  module.def("pack_and_decode", pack_and_decode);

  using Words = std::vector<std::string>;
  module.def(
      "build_library",
      [](std::string folder, Words compile, Words link, Words sources, Words include_folders, std::string output,
         std::string cache, Words compilers, Words environment) {
        return build_library({folder, compile, link, sources, include_folders, output, cache, compilers, environment});
      },
      "folder"_a, "compile"_a, "link"_a, "sources"_a, "include_folders"_a, "output"_a, "cache"_a, "compilers"_a,
      "environment"_a, py::call_guard<WithoutGil>());
  module.def("shape_of", [](py::handle capsule) {
    const mpkc_tensor tensor = Tensors::from_capsule(capsule);
    return std::vector<int64_t>(tensor.shape, tensor.shape + tensor.ndim);
  });

  py::class_<Tensors>(module, "Tensors").def(py::init<std::vector<Tensors::Description>, int32_t, int32_t>());
  py::class_<LoadedModel>(module, "Model")
      .def(py::init<std::string, std::string, py::dict, py::kwargs>())
      .def("require_owning_process", &LoadedModel::require_owning_process)
      .def("describe", &LoadedModel::describe)
      .def("statistics", &LoadedModel::statistics)
      .def("run", &LoadedModel::run)
      .def("run_at", &LoadedModel::run_at)
      .def("read_buffer", &LoadedModel::read_buffer)
      .def("trace_step", &LoadedModel::trace_step)
      .def("read_trace", &LoadedModel::read_trace)
      .def("submit", &LoadedModel::submit)
      .def("wait", &LoadedModel::wait)
      .def("poll", &LoadedModel::poll)
      .def("set_mask", &LoadedModel::set_mask)
      .def("follow", &LoadedModel::follow)
      .def("cancel", &LoadedModel::cancel)
      .def("open_sequence", &LoadedModel::open_sequence)
      .def("fork_sequence", &LoadedModel::fork_sequence)
      .def("set_salt", &LoadedModel::set_salt)
      .def("append", &LoadedModel::append)
      .def("sequence_tokens", &LoadedModel::sequence_tokens)
      .def("truncate", &LoadedModel::truncate)
      .def("close_sequence", &LoadedModel::close_sequence);
}
