#include "base/coprocess.h"

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <system_error>

namespace shardpress {

// Unlike a pipe, a socket can be written without the risk of SIGPIPE. Unlike fork, posix_spawn
// leaves alone the memory that MPI has registered with a network card.
Coprocess::Coprocess(std::vector<std::string> command) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    throw std::system_error(errno, std::generic_category());
  socket_ = Descriptor(ends[0]);
  const Descriptor theirs(ends[1]);
  std::vector<char*> words(command.size() + 1);
  for (std::size_t i = 0; i < command.size(); ++i) words[i] = command[i].data();

  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO})
    ::posix_spawn_file_actions_adddup2(&actions, theirs.get(), stream);
  const int failure = ::posix_spawnp(&child_, words[0], &actions, nullptr, words.data(), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) throw std::system_error(failure, std::generic_category());
}

Coprocess::~Coprocess() {
  ::kill(child_, SIGKILL);
  while (::waitpid(child_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

void Coprocess::send(std::string message) const {
  message += '\0';
  for (std::string_view rest = message; !rest.empty();) {
    const ssize_t sent = ::send(socket_.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return;
    if (sent > 0) rest.remove_prefix(sent);
  }
}

std::optional<std::string> Coprocess::receive() {
  std::size_t end = received_.find('\0', taken_);
  while (end == std::string::npos) {
    received_.erase(0, std::exchange(taken_, 0));
    std::array<char, 1 << 16> block{};
    const ssize_t got = ::recv(socket_.get(), block.data(), block.size(), 0);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) return std::nullopt;
    received_.append(block.data(), got);
    end = received_.find('\0', received_.size() - got);
  }
  const std::size_t begin = std::exchange(taken_, end + 1);
  return received_.substr(begin, end - begin);
}

}  // namespace shardpress
