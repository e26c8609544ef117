// The same as c_client.c, through the C++ wrapper.
#include <iostream>

#include "mpkc.hpp"

int main(int, char** argv) {
  mpkc::Model model(argv[1]);
  if (!model.describe().is_decoder) return 1;
  for (int32_t token : model.generate({1, 2, 3}, 5)) std::cout << token << " ";
  try {
    model.generate({}, 5);
  } catch (const mpkc::Error& error) {
    std::cout << "\n" << error.what() << "\n";
  }
}
