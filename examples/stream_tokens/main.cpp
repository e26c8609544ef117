// Continues the token ids on the command line, and prints each new one as it comes.
#include <iostream>

#include "mpkc.hpp"

int main(int argc, char** argv) try {
  std::vector<int32_t> prompt;
  for (int i = 1; i < argc; ++i) prompt.push_back(std::stoi(argv[i]));

  mpkc::Model model(MODEL_FOLDER);
  mpkc_request request = {};
  request.tokens = prompt.data();
  request.token_count = prompt.size();
  request.max_new_tokens = 16;
  model.stream(request, [](int32_t token) { std::cout << token << std::endl; });
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
