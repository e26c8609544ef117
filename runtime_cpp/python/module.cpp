// mpkc._runtime: the blob's records and reader, the builder, and a loaded model.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstring>
#include <deque>

#include "src/blob.h"
#include "src/builder.h"
#include "src/error.h"
#include "src/library.h"

namespace py = pybind11;
using namespace py::literals;

namespace mpkc {
namespace {

// Takes a dict of DLPack capsules or NumPy arrays, which must outlive it. NumPy can't export bfloat16 or read-only
// arrays through DLPack.
class Tensors {
 public:
  explicit Tensors(const py::dict& values) {
    for (const auto& [name, value] : values) {
      const bool is_array = py::isinstance<py::array>(value);
      list.push_back({names_.emplace_back(name.cast<std::string>()).c_str(),
                      is_array ? from_array(value.cast<py::array>()) : from_capsule(value)});
    }
  }

  static mpkc_tensor from_capsule(py::handle capsule) {
    void* managed = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
    if (!managed) throw py::error_already_set();
    return *static_cast<mpkc_tensor*>(managed);
  }

  std::vector<mpkc_named_tensor> list;

 private:
  mpkc_tensor from_array(const py::array& array) {
    if (!(array.flags() & py::array::c_style)) fail(MPKC_INVALID_ARGUMENT, "'", names_.back(), "' is not contiguous");
    const std::string type = py::str(array.dtype().attr("name"));
    constexpr uint8_t kOpaque = 3;
    const uint8_t code = type == "bfloat16"            ? 4
                         : type.rfind("float", 0) == 0 ? 2
                         : type.rfind("int", 0) == 0   ? 0
                                                       : kOpaque;
    std::vector<int64_t>& shape = shapes_.emplace_back(array.shape(), array.shape() + array.ndim());
    return {const_cast<void*>(array.data()),
            {1, 0},
            int32_t(array.ndim()),
            {code, uint8_t(array.itemsize() * 8), 1},
            shape.data(),
            nullptr,
            0};
  }

  std::deque<std::string> names_;
  std::deque<std::vector<int64_t>> shapes_;
};

class LoadedModel {
 public:
  LoadedModel(const std::string& library, const std::string& folder, const py::dict& weights, int32_t device,
              uint32_t deadline_ms, uint32_t jitter_seed, uint32_t loads_in_flight)
      : library_(library) {
    const Tensors bound(weights);
    const mpkc_options options{sizeof options,    device,           deadline_ms, jitter_seed, loads_in_flight,
                               bound.list.data(), bound.list.size()};
    call(library_.create, folder.c_str(), &options, &handle_);
  }
  LoadedModel(const LoadedModel&) = delete;
  ~LoadedModel() { library_.destroy(handle_); }

  py::dict describe() {
    mpkc_info info = {};
    info.size = sizeof info;
    call(library_.describe, handle_, &info);
    py::list ports;
    for (int32_t i = 0; i < info.port_count; ++i) {
      mpkc_port port;
      call(library_.describe_port, handle_, i, &port);
      const std::vector<int64_t> shape(port.row_shape, port.row_shape + port.row_rank);
      ports.append(py::make_tuple(port.name, bool(port.is_output), shape));
    }
    return py::dict("is_decoder"_a = bool(info.is_decoder), "is_emulated"_a = bool(info.is_emulated),
                    "max_batch"_a = info.max_batch, "max_context"_a = info.max_context,
                    "vocabulary"_a = info.vocabulary, "device_bytes"_a = info.device_bytes,
                    "device_name"_a = info.device_name, "ports"_a = ports);
  }

  void run(const py::dict& values, uintptr_t stream) {
    const Tensors tensors(values);
    call(library_.run, handle_, tensors.list.data(), tensors.list.size(), reinterpret_cast<void*>(stream));
  }

  uint64_t submit(const std::vector<int32_t>& tokens, int32_t max_new_tokens, const std::vector<int32_t>& stops,
                  bool ignore_eos) {
    const mpkc_request request{sizeof request, tokens.data(), tokens.size(), max_new_tokens,
                               ignore_eos,     stops.data(),  stops.size()};
    uint64_t id;
    call(library_.submit, handle_, &request, &id);
    return id;
  }

  void advance(uint32_t max_steps) { call(library_.advance, handle_, max_steps, nullptr); }
  void cancel(uint64_t id) { call(library_.cancel, handle_, id); }

  std::pair<std::vector<int32_t>, int> poll(uint64_t id) {
    std::vector<int32_t> tokens(4096);
    size_t count;
    mpkc_finish finish;
    call(library_.poll, handle_, id, tokens.data(), tokens.size(), &count, &finish);
    tokens.resize(count);
    return {tokens, finish};
  }

 private:
  template <class... Arguments>
  static void call(Arguments... arguments) {
    const py::gil_scoped_release unlocked;
    checked(arguments...);
  }

  const Library library_;
  mpkc_model* handle_ = nullptr;
};

template <class Record>
py::array_t<Record> as_array(const std::vector<Record>& records) {
  return py::array_t<Record>(records.size(), records.data());
}

py::dict read_blob(const std::string& path) {
  const Blob blob(path);
  return py::dict("header"_a = as_array(std::vector{blob.header}), "model"_a = as_array(std::vector{blob.model}),
                  "text"_a = as_array(std::vector<uint8_t>(blob.text.begin(), blob.text.end())),
                  "ports"_a = as_array(blob.ports), "weights"_a = as_array(blob.weights),
                  "buffers"_a = as_array(blob.buffers), "pieces"_a = as_array(blob.pieces),
                  "operators"_a = as_array(blob.operators), "graphs"_a = as_array(blob.graphs),
                  "tasks"_a = as_array(blob.tasks), "events"_a = as_array(blob.events));
}

void define_format(py::module_& module) {
  PYBIND11_NUMPY_DTYPE(format::Header, magic, version, section_count, checksum, bytes, build_id, offsets, counts);
  PYBIND11_NUMPY_DTYPE(format::Model, is_decoder, element, compute_capability, workers, loads_in_flight, max_context,
                       vocabulary, stop_tokens);
  PYBIND11_NUMPY_DTYPE(format::Port, name, is_output, row_rank, row_shape);
  PYBIND11_NUMPY_DTYPE(format::Weight, name, element, rows, columns, file_offset, checksum, mean, deviation);
  PYBIND11_NUMPY_DTYPE(format::Buffer, kind, columns, bytes);
  PYBIND11_NUMPY_DTYPE(format::Piece, weight, buffer, transposed, start, count, destination, step);
  PYBIND11_NUMPY_DTYPE(format::Operator, name, kind, variant, operands);
  PYBIND11_NUMPY_DTYPE(format::Graph, rows, task_count, event_count, empty_task_count, pairs, direct_pairs);
  PYBIND11_NUMPY_DTYPE(format::Task, operator_index, tile, row, rows, column, columns, wait_event, trigger_event,
                       worker);
  PYBIND11_NUMPY_DTYPE(format::Event, trigger_count, first_task, last_task);
  module.attr("HEADER") = py::dtype::of<format::Header>();
  // In the order of format::Section.
  module.attr("SECTIONS") =
      py::dict("model"_a = py::dtype::of<format::Model>(), "text"_a = py::dtype::of<uint8_t>(),
               "ports"_a = py::dtype::of<format::Port>(), "weights"_a = py::dtype::of<format::Weight>(),
               "buffers"_a = py::dtype::of<format::Buffer>(), "pieces"_a = py::dtype::of<format::Piece>(),
               "operators"_a = py::dtype::of<format::Operator>(), "graphs"_a = py::dtype::of<format::Graph>(),
               "tasks"_a = py::dtype::of<format::Task>(), "events"_a = py::dtype::of<format::Event>());
  module.attr("BUFFER_KINDS") =
      py::dict("activation"_a = +format::kActivation, "cache"_a = +format::kCache, "matrix"_a = +format::kMatrix,
               "vector"_a = +format::kVector, "table"_a = +format::kTable);
  module.attr("ELEMENTS") = py::dict("bf16"_a = uint32_t(Element::kBf16), "fp16"_a = uint32_t(Element::kFp16),
                                     "fp32"_a = uint32_t(Element::kFp32));
  module.attr("MAGIC") = py::bytes(format::kMagic);
  module.attr("FORMAT_VERSION") = format::kVersion;
  module.attr("CHECKSUM_START") = format::kChecksumStart;
  module.attr("NONE") = kNone;
  module.attr("MAX_ROWS") = kMaxRows;
  module.attr("MAX_ROW_RANK") = format::kMaxRowRank;
  module.attr("MAX_OPERANDS") = kMaxOperands;
  module.attr("MAX_PORTS") = kMaxPorts;
  module.attr("MAX_STOP_TOKENS") = kMaxStopTokens;
  module.attr("KV_PAGE_POSITIONS") = kKvPagePositions;
  module.def("read_blob", read_blob);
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
  define_format(module);

  using Words = std::vector<std::string>;
  module.def(
      "build_library",
      [](std::string folder, Words compile, Words link, Words sources, Words include_folders, std::string output,
         std::string cache) { return build_library({folder, compile, link, sources, include_folders, output, cache}); },
      "folder"_a, "compile"_a, "link"_a, "sources"_a, "include_folders"_a, "output"_a, "cache"_a,
      py::call_guard<py::gil_scoped_release>());
  module.def("shape_of", [](py::handle capsule) {
    const mpkc_tensor tensor = Tensors::from_capsule(capsule);
    return std::vector<int64_t>(tensor.shape, tensor.shape + tensor.ndim);
  });

  py::class_<LoadedModel>(module, "Model")
      .def(py::init<std::string, std::string, py::dict, int32_t, uint32_t, uint32_t, uint32_t>(), "library"_a,
           "folder"_a, "weights"_a, "device"_a, "deadline_ms"_a, "jitter_seed"_a, "loads_in_flight"_a)
      .def("describe", &LoadedModel::describe)
      .def("run", &LoadedModel::run)
      .def("submit", &LoadedModel::submit)
      .def("advance", &LoadedModel::advance)
      .def("poll", &LoadedModel::poll)
      .def("cancel", &LoadedModel::cancel);
}
