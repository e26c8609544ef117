#include "python/builder.h"

#include <spawn.h>
#include <sys/wait.h>

#include <filesystem>
#include <future>
#include <random>
#include <set>

#include "src/artifact/file.h"

namespace mpkc {
namespace {

namespace fs = std::filesystem;
using Command = std::vector<std::string>;

// Returns all that the command printed.
std::string run_command(Command command, const std::string& folder, const Command& more) {
  command.insert(command.end(), more.begin(), more.end());
  std::vector<char*> arguments;
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);

  int ends[2];
  if (pipe2(ends, O_CLOEXEC)) fail(MPKC_BUILD_FAILED, "can't open a pipe: ", std::strerror(errno));
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addchdir_np(&actions, folder.c_str());
  for (int stream : {STDOUT_FILENO, STDERR_FILENO}) posix_spawn_file_actions_adddup2(&actions, ends[1], stream);
  pid_t child;
  const int refusal = posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  std::string output;
  char chunk[4096];
  for (ssize_t got; (got = read(ends[0], chunk, sizeof chunk)) > 0 || (got < 0 && errno == EINTR);) {
    if (got > 0) output.append(chunk, got);
  }
  close(ends[0]);
  if (refusal) fail(MPKC_BUILD_FAILED, "can't start ", command[0], ": ", std::strerror(refusal));
  int status = -1;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  if (status == -1) fail(MPKC_BUILD_FAILED, "can't learn how ", command[0], " ended, while SIGCHLD is ignored");
  if (!status) return output;
  const std::string how = WIFSIGNALED(status) ? join(" was ended by signal ", WTERMSIG(status)) : " failed";
  fail(MPKC_BUILD_FAILED, command[0], how, ":\n", output.substr(0, 4000));
}

// FNV-1a with 128 bits.
class Digest {
 public:
  void add(const std::string& text) {
    for (unsigned char byte : join(text.size(), ":", text)) state_ = (state_ ^ byte) * ((Wide(1) << 88) + 0x13B);
  }
  void add_file(const fs::path& path) {
    const File file(path);
    std::string contents(file.size(), 0);
    file.read(contents.data(), 0, contents.size());
    add(contents);
  }
  std::string name() const { return join(std::hex, uint64_t(state_ >> 64), "-", uint64_t(state_)); }

 private:
  using Wide = unsigned __int128;
  Wide state_ = Wide(0x6C62272E07BB0142) << 64 | 0x62B821756295C58D;
};

// The result appears whole or not at all, so neither a killed build nor two at once spoil it.
void produce(const fs::path& result, const Command& command, const std::string& folder, Command inputs) {
  const fs::path partial =
      result.parent_path() / join(".partial-", std::random_device()(), result.extension().string());
  inputs.insert(inputs.end(), {"-o", partial});
  try {
    run_command(command, folder, inputs);
    fs::rename(partial, result);
  } catch (...) {
    std::remove(partial.c_str());
    throw;
  }
}

// What killed builds have left. No compiler takes a day.
void sweep(const fs::path& cache) {
  std::error_code gone;
  for (const auto& entry : fs::directory_iterator(cache)) {
    if (entry.path().filename().string().rfind(".partial-", 0)) continue;
    const auto written = entry.last_write_time(gone);
    if (!gone && fs::file_time_type::clock::now() - written > std::chrono::hours(24)) fs::remove(entry, gone);
  }
}

int build(const BuildJob& job) {
  const fs::path folder = fs::absolute(job.folder), cache = fs::absolute(job.cache);
  fs::create_directories(cache);
  sweep(cache);
  Command compile = job.compile;
  Digest common;
  common.add(run_command({compile.at(0)}, folder, {"--version"}));
  std::set<fs::path> headers;
  for (const std::string& include : job.include_folders) {
    compile.push_back("-I" + include);
    for (const auto& entry : fs::recursive_directory_iterator(folder / include)) {
      if (entry.is_regular_file()) headers.insert(entry.path().lexically_relative(folder));
    }
  }
  for (const std::string& word : compile) common.add(word);
  for (const fs::path& header : headers) common.add(header), common.add_file(folder / header);

  Command objects;
  std::vector<std::future<void>> running;
  for (const std::string& source : job.sources) {
    Digest digest = common;
    digest.add_file(folder / source);
    const fs::path object = cache / (digest.name() + ".o");
    objects.push_back(object);
    if (fs::exists(object)) continue;
    running.push_back(std::async(std::launch::async, [=] { produce(object, compile, folder, {"-c", source}); }));
  }
  for (std::future<void>& one : running) one.get();
  if (!job.output.empty()) produce(folder / job.output, job.link, folder, objects);
  return running.size();
}

}  // namespace

int build_library(const BuildJob& job) {
  try {
    return build(job);
  } catch (const fs::filesystem_error& error) {
    fail(MPKC_BUILD_FAILED, "the build can't use ", error.path1(), ": ", error.code().message());
  }
}

}  // namespace mpkc
