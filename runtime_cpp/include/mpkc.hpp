// The C API with ownership and exceptions.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "mpkc.h"

namespace mpkc {

class Error : public std::runtime_error {
 public:
  Error(mpkc_status status, const std::string& message) : std::runtime_error(message), status(status) {}
  const mpkc_status status;
};

// Calls a function of the C API without its last argument, and throws its error.
template <class Function, class... Arguments>
void checked(Function function, Arguments... arguments) {
  mpkc_error error;
  if (const mpkc_status status = function(arguments..., &error)) throw Error(status, error.message);
}

class Model {
 public:
  explicit Model(const std::string& folder, const mpkc_options* options = nullptr) {
    mpkc_model* handle;
    checked(mpkc_create, folder.c_str(), options, &handle);
    handle_.reset(handle);
  }

  mpkc_model* handle() const { return handle_.get(); }

  mpkc_info describe() const {
    mpkc_info info = {};
    info.size = sizeof info;
    checked(mpkc_describe, handle(), &info);
    return info;
  }

  void run(const std::vector<mpkc_named_tensor>& tensors, void* stream = nullptr) {
    checked(mpkc_run, handle(), tensors.data(), tensors.size(), stream);
  }

  // Returns the new tokens.
  std::vector<int32_t> generate(const std::vector<int32_t>& prompt, int32_t max_new_tokens, void* stream = nullptr) {
    mpkc_request request = {};
    request.size = sizeof request;
    request.tokens = prompt.data();
    request.token_count = prompt.size();
    request.max_new_tokens = max_new_tokens;
    uint64_t id;
    checked(mpkc_submit, handle(), &request, &id);
    std::vector<int32_t> tokens;
    for (mpkc_finish finish = MPKC_RUNNING; finish == MPKC_RUNNING;) {
      constexpr uint32_t kSteps = 64;
      int32_t fresh[kSteps];
      size_t count;
      checked(mpkc_advance, handle(), kSteps, stream);
      checked(mpkc_poll, handle(), id, fresh, kSteps, &count, &finish);
      tokens.insert(tokens.end(), fresh, fresh + count);
    }
    return tokens;
  }

 private:
  struct Destroy {
    void operator()(mpkc_model* model) const { mpkc_destroy(model); }
  };
  std::unique_ptr<mpkc_model, Destroy> handle_;
};

}  // namespace mpkc
