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

  void follow() { checked(mpkc_follow, handle()); }

  void run(const std::vector<mpkc_named_tensor>& tensors, void* stream = nullptr) {
    checked(mpkc_run, handle(), tensors.data(), tensors.size(), stream);
  }
  void enqueue(const std::vector<mpkc_named_tensor>& tensors, void* stream = nullptr) {
    checked(mpkc_enqueue, handle(), tensors.data(), tensors.size(), stream);
  }

  // Returns the new tokens, which are chosen greedily.
  std::vector<int32_t> generate(const std::vector<int32_t>& prompt, int32_t max_new_tokens, void* stream = nullptr) {
    mpkc_request request = {};
    request.tokens = prompt.data();
    request.token_count = prompt.size();
    request.max_new_tokens = max_new_tokens;
    if (stream) checked(mpkc_advance, handle(), 0, stream);
    std::vector<int32_t> tokens;
    this->stream(request, [&](int32_t token) { tokens.push_back(token); });
    return tokens;
  }

  // Calls `on_token` with each new token as it comes. If that throws, the request is cancelled.
  template <class OnToken>
  mpkc_finish stream(mpkc_request request, OnToken on_token) {
    request.size = sizeof request;
    uint64_t id;
    checked(mpkc_submit, handle(), &request, &id);
    mpkc_finish finish = MPKC_RUNNING;
    try {
      while (finish == MPKC_RUNNING) {
        int32_t token;
        size_t count;
        checked(mpkc_wait, handle(), &id, 1, nullptr, UINT32_MAX, 0);
        checked(mpkc_poll, handle(), id, &token, 1, &count, &finish);
        if (count) on_token(token);
      }
    } catch (...) {
      mpkc_cancel(handle(), id, nullptr);
      throw;
    }
    return finish;
  }

 private:
  struct Destroy {
    void operator()(mpkc_model* model) const { mpkc_destroy(model); }
  };
  std::unique_ptr<mpkc_model, Destroy> handle_;
};

}  // namespace mpkc
