#include "src/decoder.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "src/weights.h"

namespace mpkc {

Decoder::Decoder(Session& session)
    : session_(session),
      model_(session.blob.model),
      tokens_(platform::allocate(uint64_t(session.blob.max_batch()) * (model_.max_context + 1) * 4)),
      page_table_(platform::allocate(uint64_t(session.kv_pages()) * 4)),
      free_slots_(session.blob.max_batch()),
      free_pages_(session.kv_pages()) {
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
  std::iota(free_pages_.begin(), free_pages_.end(), 0);
}

// The last token generated is never fed, so a slot holds one more than the context.
int32_t* Decoder::tokens_of(int slot) const {
  return reinterpret_cast<int32_t*>(tokens_.get()) + uint64_t(slot) * (model_.max_context + 1);
}

void Decoder::check_token(int64_t token, const char* role) const {
  if (token >= 0 && token < model_.vocabulary) return;
  fail(MPKC_INVALID_ARGUMENT, "the ", role, " ", token, " is outside the vocabulary of ", model_.vocabulary);
}

template <class Integer>
Decoder::Request Decoder::new_request(const Integer* tokens, size_t count, int32_t max_new_tokens) const {
  if (count == 0 || !tokens) fail(MPKC_INVALID_ARGUMENT, "the prompt is empty");
  if (count > model_.max_context) {
    fail(MPKC_INVALID_ARGUMENT, "the prompt has ", count, " tokens, and the model was compiled with --max-context ",
         model_.max_context);
  }
  if (max_new_tokens < 0) fail(MPKC_INVALID_ARGUMENT, "max_new_tokens is negative");
  for (size_t i = 0; i < count; ++i) check_token(tokens[i], "token");
  Request request;
  request.tokens.assign(tokens, tokens + count);
  request.delivered = request.sequence.length = count;
  request.sequence.limit = std::min<uint64_t>(count + max_new_tokens, model_.max_context + 1);
  std::fill_n(request.sequence.stop_tokens, kMaxStopTokens, -1);
  return request;
}

uint64_t Decoder::submit(const mpkc_request& given) {
  Request request = new_request(given.tokens, given.token_count, given.max_new_tokens);
  if (given.stop_token_count && !given.stop_tokens) fail(MPKC_INVALID_ARGUMENT, "the list of stop tokens is null");
  std::set<int32_t> stops(given.stop_tokens, given.stop_tokens + given.stop_token_count);
  for (int32_t token : stops) check_token(token, "stop token");
  if (!given.ignore_eos) stops.insert(model_.stop_tokens, model_.stop_tokens + kMaxStopTokens), stops.erase(-1);
  if (stops.size() > kMaxStopTokens) {
    fail(MPKC_INVALID_ARGUMENT, "a request may have ", kMaxStopTokens, " stop tokens, and this has ", stops.size());
  }
  std::copy(stops.begin(), stops.end(), request.sequence.stop_tokens);
  if (given.max_new_tokens == 0) request.sequence.finish = Finish::kLength;
  requests_.emplace(next_id_, std::move(request));
  return next_id_++;
}

Decoder::Request& Decoder::find(uint64_t id) {
  const auto found = requests_.find(id);
  if (found == requests_.end()) fail(MPKC_INVALID_ARGUMENT, "request ", id, " is unknown, or has ended");
  return found->second;
}

// Reserves every page that the request can reach. The pool has a whole context for each slot.
bool Decoder::admit(Request& request, platform::Stream stream) {
  if (free_slots_.empty()) return false;
  const int slot = free_slots_.back();
  const int pages = ceil_div(std::min<int>(request.sequence.limit, model_.max_context), kKvPagePositions);
  request.pages.assign(free_pages_.rbegin(), free_pages_.rbegin() + pages);
  platform::upload(page_table_.get() + uint64_t(slot) * session_.pages_per_slot() * 4, request.pages.data(), pages * 4,
                   stream);
  platform::upload(tokens_of(slot), request.tokens.data(), request.tokens.size() * 4, stream);
  free_pages_.resize(free_pages_.size() - pages);
  free_slots_.pop_back();
  request.slot = slot;
  return true;
}

void Decoder::release(Request& request) {
  if (request.slot < 0) return;
  free_slots_.push_back(request.slot);
  free_pages_.insert(free_pages_.end(), request.pages.begin(), request.pages.end());
  request.slot = -1;
}

void Decoder::advance(uint32_t max_steps, platform::Stream stream) {
  std::vector<Request*> running;
  for (auto& [id, request] : requests_) {
    if (!request.open()) continue;
    if (request.slot < 0 && !admit(request, stream)) {
      // Others wait, so return when a slot is sure to be free.
      for (const Request* r : running) {
        max_steps = std::min<uint32_t>(max_steps, r->sequence.limit - 1 - r->sequence.position);
      }
      break;
    }
    running.push_back(&request);
  }
  if (!running.empty() && max_steps) run_steps(running, max_steps, stream);
}

void Decoder::run_steps(const std::vector<Request*>& running, uint32_t max_steps, platform::Stream stream) {
  State state = {};
  for (const Request* request : running) {
    const int32_t position = request->sequence.position;
    state.plan.row[state.plan.rows++] = {request->slot, position, request->tokens[position], request->logits};
    state.sequences[request->slot] = request->sequence;
  }
  Launch arguments = {};
  arguments.max_steps = max_steps;
  arguments.tokens = tokens_of(0);
  arguments.page_table = reinterpret_cast<const int32_t*>(page_table_.get());
  arguments.tokens_per_slot = model_.max_context + 1;
  arguments.pages_per_slot = session_.pages_per_slot();
  arguments.vocabulary = model_.vocabulary;
  try {
    session_.launch(arguments, running.size(), state, stream);
  } catch (const Error& error) {
    for (Request* request : running) request->failure.emplace(error), release(*request);
    throw;
  }
  for (Request* request : running) {
    const Sequence& sequence = request->sequence = state.sequences[request->slot];
    if (const size_t known = request->tokens.size(), fresh = sequence.length - known; fresh) {
      request->tokens.resize(sequence.length);
      platform::download(&request->tokens[known], tokens_of(request->slot) + known, fresh * 4, stream);
    }
    if (sequence.finish == Finish::kNotFinite) {
      const char* remedy = Element(model_.element) == Element::kFp16 ? ", or try --dtype bf16" : "";
      request->failure.emplace(MPKC_NOT_FINITE, join("the logits at position ", sequence.position - 1,
                                                     " hold NaN or infinity; check the weights", remedy));
    }
    if (!request->open()) release(*request);
  }
}

mpkc_finish Decoder::poll(uint64_t id, int32_t* tokens, size_t capacity, size_t& count) {
  Request& request = find(id);
  count = std::min(capacity, request.tokens.size() - request.delivered);
  std::copy_n(request.tokens.begin() + request.delivered, count, tokens);
  request.delivered += count;
  // A failure is reported on its own, after the tokens that came before it.
  if (request.open() || request.delivered < request.tokens.size() || (request.failure && count)) return MPKC_RUNNING;
  const Request ended = std::move(requests_.extract(id).mapped());
  if (ended.failure) throw *ended.failure;
  return ended.sequence.finish == Finish::kStop ? MPKC_FINISH_STOP : MPKC_FINISH_LENGTH;
}

void Decoder::cancel(uint64_t id) {
  release(find(id));
  requests_.erase(id);
}

void Decoder::score(const Tensor& ids, const Tensor& logits, platform::Stream stream) {
  if (ids.shape.size() != 2) {
    fail(MPKC_INVALID_ARGUMENT, "'", ids.name, "' must be [batch, length], not ", to_string(ids.shape));
  }
  const Shape expected{ids.shape[0], ids.shape[1], model_.vocabulary};
  if (logits.shape != expected || logits.element() != Element::kFp32) {
    fail(MPKC_INVALID_ARGUMENT, "'", logits.name, "' must be float32 of the shape ", to_string(expected));
  }
  const size_t slots = session_.blob.max_batch(), batch = ids.shape[0], length = ids.shape[1];
  if (free_slots_.size() < slots) fail(MPKC_INVALID_ARGUMENT, "requests are running; finish or cancel them first");
  if (ids.size == 0) fail(MPKC_INVALID_ARGUMENT, "'", ids.name, "' is empty");
  const std::vector<int64_t> tokens = ids.integers(stream);
  for (size_t first = 0; first < batch; first += slots) {
    float* to = reinterpret_cast<float*>(logits.data) + first * length * model_.vocabulary;
    score_group(&tokens[first * length], std::min(slots, batch - first), length, logits, to, stream);
  }
}

void Decoder::score_group(const int64_t* ids, size_t batch, size_t length, const Tensor& logits, float* to,
                          platform::Stream stream) {
  std::vector<Request> requests;
  std::vector<Request*> running;
  for (size_t i = 0; i < batch; ++i) requests.push_back(new_request(ids + i * length, length, 0));
  // Logits for the host pass through a staging area, a few steps at a time.
  const size_t width = model_.vocabulary;
  const size_t chunk = logits.local ? length : std::clamp<size_t>(kStagingBytes / (batch * width * 4), 1, length);
  const platform::Memory staged = logits.local ? nullptr : platform::allocate(batch * chunk * width * 4);
  try {
    for (size_t i = 0; i < batch; ++i) {
      requests[i].logits = (staged ? reinterpret_cast<float*>(staged.get()) : to) + i * chunk * width;
      admit(requests[i], stream);
      running.push_back(&requests[i]);
    }
    for (size_t position = 0; position < length; position += chunk) {
      const size_t steps = std::min(chunk, length - position);
      run_steps(running, steps, stream);
      for (size_t i = 0; i < batch; ++i) {
        if (requests[i].failure) throw *requests[i].failure;
        if (staged)
          platform::download(to + (i * length + position) * width, requests[i].logits, steps * width * 4, stream);
      }
    }
  } catch (...) {
    for (Request& request : requests) release(request);
    throw;
  }
}

}  // namespace mpkc
