// Checks of copies within a device, to and from the host, and between ranks.

#include <fmt/format.h>

#include "base/log.h"
#include "device/transfer.h"
#include "selftest/checks.h"

namespace shardpress::selftest {
namespace {

Bytes pattern(Index size, Index seed) {
  Bytes bytes(size);
  std::uint64_t state = seed;
  for (std::byte& byte : bytes) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    byte = static_cast<std::byte>(state >> 56);
  }
  return bytes;
}

// Long enough that work which fails to wait for a copy overtakes it.
Index large_size(const Trial& trial) { return trial.quick ? 300'007 : 16'000'057; }

void check_copies(Trial& trial) {
  Backend& device = trial.device;
  for (const Index size : {Index{0}, Index{1}, Index{1001}, large_size(trial)}) {
    const Bytes sent = pattern(size, 1);
    Bytes expected = pattern(size + 8, 2);
    const Buffer source(device, pattern(size + 8, 3));
    const Buffer target(device, expected);
    Bytes reused = sent;
    device.upload(reused, source.data() + 3);
    std::ranges::fill(reused, std::byte{0});
    device.copy(source.span().subspan(3, size), target.data() + 5);
    device.download(source.data() + 3, reused);
    trial.compare_bytes("there and back", sent, reused);
    std::ranges::copy(sent, expected.begin() + 5);
    trial.compare_bytes("within the device", expected, target.download());
  }
}

// Each step is ordered after the one before by an event alone.
void check_overlapped_copies(Trial& trial) {
  Backend& device = trial.device;
  const Index size = large_size(trial);
  const Buffer first(device, pattern(size, 0));
  const Buffer<std::byte> second(device, size);
  const Buffer<std::byte> earlier(device, size);
  PinnedBuffer outgoing(device, size);
  PinnedBuffer incoming(device, size);
  for (Index round = 1; round <= 3; ++round) {
    const Bytes sent = pattern(size, round);
    std::ranges::copy(sent, outgoing.bytes().begin());
    device.copy(first.span(), earlier.data());
    outgoing.start_upload(first.span(), device.mark())->hold_later_work();
    device.copy(first.span(), second.data());
    incoming.start_download(second.span(), device.mark())->wait();
    trial.compare_bytes("there and back", sent, incoming.bytes());
    trial.compare_bytes("what was read before the upload", pattern(size, round - 1),
                        earlier.download());
  }
}

void check_marks(Trial& trial) {
  Backend& device = trial.device;
  const Buffer source(device, pattern(large_size(trial), 0));
  const Buffer<std::byte> target(device, source.size());
  const Stopwatch watch;
  const Mark start = device.mark();
  for (int i = 0; i < 8; ++i) device.copy(source.span(), target.data());
  const Mark end = device.mark();
  end->wait();
  const double on_host = watch.seconds();
  const double between = end->seconds_since(*start);
  // The two clocks differ in rate and resolution.
  const bool plausible = between > 0 && between <= 1.05 * on_host + 1e-4;
  const std::string times =
      fmt::format("{:.3g} ms between marks, {:.3g} ms on the host", between * 1e3, on_host * 1e3);
  if (!plausible) trial.fail("expected a time within the host's, found " + times);
  trial.note(times);
}

// Every rank exchanges messages with every other; a lone rank does so with itself.
void check_exchange(Trial& trial, std::initializer_list<Index> sizes) {
  Backend& device = trial.device;
  const int rank = trial.cluster.rank();
  const int ranks = trial.cluster.size();
  const auto content = [&](int from, int to, Index size) {
    return pattern(size == 0 ? 0 : size + (from + 2 * to) % 7,
                   (Index{from} * ranks + to) ^ size << 24);
  };
  Messages messages;
  std::vector<Buffer<std::byte>> sources;
  std::vector<Buffer<std::byte>> sent;
  std::vector<Buffer<std::byte>> received;
  std::vector<Bytes> expected;
  trial.cluster.together([&] {
    for (int peer = 0; peer < ranks; ++peer) {
      if (peer == rank && ranks > 1) continue;
      for (const Index size : sizes) {
        sources.emplace_back(device, content(rank, peer, size));
        expected.push_back(content(peer, rank, size));
        messages.sends.push_back(
            {peer, sent.emplace_back(device, Bytes(sources.back().size())).span()});
        messages.receives.push_back(
            {peer, received.emplace_back(device, Bytes(expected.back().size())).span()});
      }
    }
  });
  // These copies are still under way when the exchange is posted.
  for (std::size_t i = 0; i < sent.size(); ++i) device.copy(sources[i].span(), sent[i].data());
  device.exchange(messages)();
  for (std::size_t i = 0; i < received.size(); ++i) {
    trial.compare_bytes(
        fmt::format("message {} from rank {}", i % sizes.size(), messages.receives[i].peer),
        expected[i], received[i].download());
  }
}

// Equal shares end to end make an all-gather, and any others a broadcast from each rank.
void check_broadcast(Trial& trial, Index size, Index growth) {
  const int ranks = trial.cluster.size();
  std::vector<Range> places;
  for (Index rank = 0, end = 0; rank < ranks; ++rank, end = places.back().end)
    places.push_back({end, end + size + rank * growth});
  const Bytes expected = pattern(places.back().end, 5);
  const Buffer source = trial.cluster.agreed([&] { return Buffer(trial.device, expected); });
  const Buffer whole =
      trial.cluster.agreed([&] { return Buffer(trial.device, Bytes(expected.size())); });
  std::vector<Broadcast> shares;
  shares.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    shares.push_back({rank, whole.span().subspan(places[rank].begin, places[rank].size())});
  // This copy is still under way when the broadcast is posted.
  const Range own = places[trial.cluster.rank()];
  trial.device.copy(source.span().subspan(own.begin, own.size()), whole.data() + own.begin);
  trial.device.broadcast(trial.cluster, shares)();
  trial.compare_bytes("all shares", expected, whole.download());
}

void check_all_reduce(Trial& trial, Reduction reduction) {
  for (const Index count : {1, 777}) {
    // Beyond 32 bits, of both signs, and largest on a different rank from one entry to the next.
    std::vector<Table> shares;
    shares.reserve(trial.cluster.size());
    for (int rank = 0; rank < trial.cluster.size(); ++rank) {
      shares.push_back(trial.integers(1, count, -(Index{1} << 36), Index{1} << 36));
    }
    const Table expected(1, count, [&](Index /*row*/, Index i) {
      double sum = 0;
      double largest = shares.front()(0, i);
      for (const Table& share : shares) {
        sum += share(0, i);
        largest = std::max(largest, share(0, i));
      }
      return reduction == Reduction::kSum ? sum : largest;
    });
    const DeviceTable values = trial.array(shares[trial.cluster.rank()], Element::kInt64);
    trial.device.all_reduce({values.as<Index>(), static_cast<std::size_t>(count)}, reduction);
    trial.compare("integers", expected, values);
  }
}

}  // namespace

Checks copy_checks() {
  return {{"copy/in order", check_copies},
          {"copy/beside other work", check_overlapped_copies},
          {"copy/timing by marks", check_marks}};
}

Checks collective_checks() {
  return {
      {"exchange/small and empty", [](Trial& trial) { check_exchange(trial, {1, 0, 1001}); }, true},
      {"exchange/large",
       [](Trial& trial) {
         check_exchange(trial, {large_size(trial) / std::max(1, trial.cluster.size() - 1)});
       },
       true},
      {"broadcast/equal shares",
       [](Trial& trial) { check_broadcast(trial, large_size(trial) / trial.cluster.size(), 0); },
       true},
      {"broadcast/unequal shares", [](Trial& trial) { check_broadcast(trial, 3, 1001); }, true},
      {"agree/sum", [](Trial& trial) { check_all_reduce(trial, Reduction::kSum); }, true},
      {"agree/max", [](Trial& trial) { check_all_reduce(trial, Reduction::kMax); }, true}};
}

}  // namespace shardpress::selftest
