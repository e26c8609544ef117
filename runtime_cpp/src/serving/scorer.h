// The scorer feeds given tokens to a decoder and waits for their logits. The kernel sees ordinary requests.
#pragma once

#include "src/serving/decoder.h"

namespace mpkc {

class Scorer {
 public:
  Scorer(const Session& session, Decoder& decoder) : session_(session), decoder_(decoder) {}

  // Computes the logits after every token of every sequence, from an empty KV cache.
  void run(const Tensor& ids, const Tensor& logits, platform::Stream stream);
  // If this fails, the sequence is as it was.
  void append(uint64_t sequence, const int32_t* tokens, size_t count, const Tensor* logits, Purpose purpose,
              platform::Stream stream);

 private:
  struct Work {
    std::vector<uint64_t> sequences;
    const int32_t* tokens;  // Each sequence has `length` tokens here.
    size_t length;
    float* logits;  // This may be null.
    bool local;
    Purpose purpose;
    platform::Stream stream;
  };

  size_t staged_rows() const;
  void check_logits(const Tensor& logits, Shape leading) const;
  void feed(const Work& work);
  void feed_part(const Work& work, size_t first, size_t count, float* staged);

  const Session& session_;
  Decoder& decoder_;
  std::mutex mutex_;
  std::vector<platform::Memory> spare_staging_;  // These are kept, because freeing them would wait for the device.
};

}  // namespace mpkc
