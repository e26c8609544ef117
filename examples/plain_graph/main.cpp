// Runs a graph with one input and one output on its own buffers and stream. Rows go from stdin to stdout, as numbers.
#include <iostream>
#include <iterator>

#include "device.h"
#include "mpkc.hpp"

struct Port {
  Port(const mpkc::Model& model, int index) {
    mpkc::checked(mpkc_describe_port, model.handle(), index, &port);
    shape.insert(shape.end(), port.row_shape, port.row_shape + port.row_rank);
    for (int64_t size : shape) width *= size;
  }

  // Of float32.
  mpkc_named_tensor tensor(void* data, int64_t rows) {
    shape[0] = rows;
    return {port.name, {data, {Device::kType, 0}, int32_t(shape.size()), {2, 32, 1}, shape.data(), nullptr, 0}};
  }

  mpkc_port port;
  std::vector<int64_t> shape = {1};
  size_t width = 1;
};

int main() try {
  mpkc::Model model(MODEL_FOLDER);
  Port input(model, 0), output(model, 1);
  const std::vector<float> x(std::istream_iterator<float>(std::cin), {});
  if (x.size() % input.width) throw std::runtime_error("a row has " + std::to_string(input.width) + " numbers");
  const size_t rows = x.size() / input.width;
  std::vector<float> y(rows * output.width);

  Device device;
  void* const own_x = device.allocate(x.size() * sizeof(float));
  void* const own_y = device.allocate(y.size() * sizeof(float));
  device.copy(own_x, x.data(), x.size() * sizeof(float));
  model.enqueue({input.tensor(own_x, rows), output.tensor(own_y, rows)}, device.stream);
  device.copy(y.data(), own_y, y.size() * sizeof(float));
  device.synchronize();
  device.release(own_x);
  device.release(own_y);

  for (size_t i = 0; i < y.size(); ++i) std::cout << y[i] << ((i + 1) % output.width ? " " : "\n");
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
