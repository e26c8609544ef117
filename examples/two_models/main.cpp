// Two decoders take turns on one text: one that the build compiles, and one whose folder is the argument.
#include <iostream>

#include "mpkc.hpp"

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("usage: two_models FOLDER");
  const std::string folder = argv[1];
  mpkc::Model own(OWN_FOLDER), other(mpkc::Api::open(folder + "/libmodel.so"), folder);

  std::vector<int32_t> text = {1, 2, 3};
  for (mpkc::Model* model : {&own, &other, &own, &other}) {
    for (int32_t token : model->generate(text, 2)) text.push_back(token);
  }
  for (int32_t token : text) std::cout << token << "\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
