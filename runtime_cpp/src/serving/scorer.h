// The calls that feed given tokens to a decoder and wait for their logits. They are ordinary requests to the kernel.
#pragma once

#include "src/serving/decoder.h"

namespace mpkc {

class Scorer {
 public:
  Scorer(const Session& session, Decoder& decoder) : session_(session), decoder_(decoder) {}

  // The logits after every token of every row, from an empty cache.
  void run(const Tensor& ids, const Tensor& logits, platform::Stream stream);
  // If it fails, the sequence is as it was.
  void append(uint64_t sequence, const int32_t* tokens, size_t count, const Tensor* logits, Purpose purpose,
              platform::Stream stream);

 private:
  struct Work {
    std::vector<uint64_t> sequences;
    const int32_t* tokens;  // `length` for each sequence
    size_t length;
    float* logits;  // or null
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
  std::vector<platform::Memory> spare_staging_;  // kept, because freeing it would wait for the device
};

}  // namespace mpkc
