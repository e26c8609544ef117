// A decoder's requests. The host gives them slots and KV pages between launches; the kernel does the rest.
#pragma once

#include <map>
#include <optional>

#include "src/error.h"
#include "src/session.h"

namespace mpkc {

class Decoder {
 public:
  explicit Decoder(Session& session);

  uint64_t submit(const mpkc_request& request);
  void advance(uint32_t max_steps, platform::Stream stream);
  mpkc_finish poll(uint64_t id, int32_t* tokens, size_t capacity, size_t& count);
  void cancel(uint64_t id);
  // The logits after every token of every sequence.
  void score(const Tensor& ids, const Tensor& logits, platform::Stream stream);

 private:
  struct Request {
    std::vector<int32_t> tokens;
    size_t delivered;
    Sequence sequence = {};
    float* logits = nullptr;  // where the next launch starts to store them
    int slot = -1;
    std::vector<int32_t> pages;
    std::optional<Error> failure;

    bool open() const { return sequence.finish == Finish::kRunning && !failure; }
  };

  template <class Integer>
  Request new_request(const Integer* tokens, size_t count, int32_t max_new_tokens) const;
  void check_token(int64_t token, const char* role) const;
  Request& find(uint64_t id);
  bool admit(Request& request, platform::Stream stream);
  void release(Request& request);
  void run_steps(const std::vector<Request*>& running, uint32_t max_steps, platform::Stream stream);
  void score_group(const int64_t* ids, size_t batch, size_t length, const Tensor& logits, float* to,
                   platform::Stream stream);
  int32_t* tokens_of(int slot) const;

  Session& session_;
  const format::Model& model_;
  platform::Memory tokens_, page_table_;
  std::vector<int32_t> free_slots_, free_pages_;
  std::map<uint64_t, Request> requests_;  // in order of arrival
  uint64_t next_id_ = 1;
};

}  // namespace mpkc
