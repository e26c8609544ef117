// This does what c_client.c does, through the C++ wrapper, while another thread starts requests and gives them up.
#include <iostream>
#include <thread>

#include "mpkc.hpp"

int main(int, char** argv) {
  mpkc_options options = {};
  options.size = sizeof options;
  options.deadline_ms = 100000;  // Sanitizers slow the emulator down.
  mpkc::Model model(argv[1], &options);
  if (!model.describe().is_decoder) return 1;
  int given_up = 0;
  std::thread other([&] {
    const int32_t prompt = 7;
    mpkc_request request = {};
    request.tokens = &prompt, request.token_count = 1, request.max_new_tokens = 50, request.temperature = 1;
    for (; request.seed < 9; ++request.seed) {
      try {
        model.stream(request, [](int32_t token) { throw token; });
      } catch (int32_t) {
        ++given_up;
      }
    }
  });
  for (int32_t token : model.generate({1, 2, 3}, 5)) std::cout << token << " ";
  other.join();
  try {
    model.generate({}, 5);
  } catch (const mpkc::Error& error) {
    std::cout << "\n" << error.what() << "\n";
  }
  return given_up != 9;
}
