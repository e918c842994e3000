#include <cxxabi.h>

#include "device/kernels/kernel.h"
#include "selftest/selftest.h"
#include "support/helpers.h"
#include "support/relay.h"

namespace shardpress {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;
using Functors = decltype(Kernel::functor);

class Selftest : public testing::Test {
 protected:
  selftest::Results run_on(Backend& device, const std::string& only) {
    Log log(false);
    return selftest::run({cluster, device}, {true, scratch.path(), only}, log);
  }

  // Of the checks that start with `only`, just `name` must fail. Returns what it says.
  template <class Faulty>
  std::string the_failure(const std::string& only, const std::string& name) {
    Faulty device(cluster);
    const selftest::Results results = run_on(device, only);
    EXPECT_THAT(results.failures(), ElementsAre(name));
    for (const selftest::Outcome& check : results.checks) {
      if (!check.passed) return check.detail;
    }
    return {};
  }

  void TearDown() override { EXPECT_TRUE(std::filesystem::is_empty(scratch.path())); }

  Cluster cluster;
  TemporaryFolder scratch;
};

struct SkipsKernel : CpuRelay {
  SkipsKernel(const Cluster& cluster, std::size_t index) : CpuRelay(cluster), skipped(index) {}
  void launch(const Kernel& kernel) override {
    if (kernel.functor.index() != skipped) Relay::launch(kernel);
  }
  std::size_t skipped;
};

template <class... Functor>
std::vector<std::string> names_of(const std::variant<Functor...>* /*functors*/) {
  std::vector<std::string> names;
  for (const char* mangled : {typeid(Functor).name()...}) {
    const std::unique_ptr<char, void (*)(void*)> name(
        abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr), std::free);
    names.emplace_back(std::strrchr(name.get(), ':') + 1);
  }
  return names;
}

// A new kernel fails this until it has a check.
TEST_F(Selftest, EveryKernelHasACheckThatMissesIt) {
  const std::vector<std::string> kernels = names_of(static_cast<Functors*>(nullptr));
  for (std::size_t index = 0; index < kernels.size(); ++index) {
    const std::string name = "kernel/" + kernels[index];
    SkipsKernel device(cluster, index);
    EXPECT_THAT(run_on(device, name).failures(), ElementsAre(name));
  }
}

TEST_F(Selftest, NamesTheElementThatIsOneBitOff) {
  struct Faulty : CpuRelay {
    using CpuRelay::CpuRelay;
    void launch(const Kernel& kernel) override {
      Relay::launch(kernel);
      if (const auto* rotate = std::get_if<ApplyRope>(&kernel.functor)) {
        flip_last_bit(rotate->heads.at(40, 130));
      }
    }
  };
  EXPECT_THAT(the_failure<Faulty>("kernel/A", "kernel/ApplyRope"),
              AllOf(StartsWith("rank 0 on "), HasSubstr("at [40, 130] expected "),
                    HasSubstr(", found "), HasSubstr("(1 of 66 x 131 differ)")));
}

TEST_F(Selftest, FindsAWritePastARow) {
  struct Faulty : CpuRelay {
    using CpuRelay::CpuRelay;
    void launch(const Kernel& kernel) override {
      Relay::launch(kernel);
      *std::get<AddBias>(kernel.functor).values.at(3, 131) = 0;
    }
  };
  EXPECT_THAT(the_failure<Faulty>("kernel/AddBias", "kernel/AddBias"),
              HasSubstr("was written, at [3, 131]"));
}

TEST_F(Selftest, FindsTf32) {
  struct Faulty : CpuRelay {
    using CpuRelay::CpuRelay;
    void gemm(std::span<const Gemm> gemms) override {
      for (const Gemm& product : gemms) {
        // As a library would, only where the sizes suit tensor cores.
        const Matrix b = product.b.floats();
        for (Index i = 0; b.columns % 128 == 0 && i < b.rows * b.columns; ++i) {
          float* value = b.at(i / b.columns, i % b.columns);
          *value = float_from((bits_of(*value) + 0x1000U) & ~0x1FFFU);
        }
      }
      Relay::gemm(gemms);
    }
  };
  the_failure<Faulty>("multiply/", "multiply/float32 is not TF32");
}

TEST_F(Selftest, FindsAProductThatReadsItsResult) {
  struct Faulty : CpuRelay {
    using CpuRelay::CpuRelay;
    void gemm(std::span<const Gemm> gemms) override {
      for (Gemm product : gemms) {
        if (product.beta == 0) product.beta = 1e-30F;
        Relay::gemm({&product, 1});
      }
    }
  };
  EXPECT_THAT(the_failure<Faulty>("multiply/t", "multiply/transposes and factors"),
              HasSubstr("found nan"));
}

TEST_F(Selftest, FindsAFactorizationThatNeverFails) {
  struct Faulty : CpuRelay {
    using CpuRelay::CpuRelay;
    void cholesky(Matrix matrix, std::int32_t* failed) override {
      Relay::cholesky(matrix, failed);
      *failed = 0;
    }
  };
  Faulty device(cluster);
  EXPECT_THAT(run_on(device, "cholesky/").failures(),
              ElementsAre("cholesky/several at once", "cholesky/indefinite matrix"));
}

TEST_F(Selftest, FindsAWindowThatIsOneTooLong) {
  struct Faulty : CpuRelay {
    using CpuRelay::CpuRelay;
    void attend(const Attention& attention) override {
      Attention wider = attention;
      if (wider.window > 0) ++wider.window;
      Relay::attend(wider);
    }
  };
  Faulty device(cluster);
  EXPECT_THAT(run_on(device, "attend/").failures(),
              ElementsAre("attend/window", "attend/head sizes", "attend/pooled keys"));
}

TEST_F(Selftest, FindsEachSettingOfAttentionThatIsIgnored) {
  struct Faulty : CpuRelay {
    using CpuRelay::CpuRelay;
    void attend(const Attention& attention) override {
      Attention changed = attention;
      change(changed);
      Relay::attend(changed);
    }
    std::function<void(Attention&)> change;
  };
  Faulty device(cluster);
  const auto failures = [&](const std::function<void(Attention&)>& change) {
    device.change = change;
    return run_on(device, "attend/").failures();
  };
  EXPECT_THAT(failures([](Attention& each) { each.sinks = nullptr; }),
              ElementsAre("attend/sinks", "attend/pooled keys"));
  EXPECT_THAT(failures([](Attention& each) { each.soft_cap = 0; }), ElementsAre("attend/soft cap"));
  EXPECT_THAT(failures([](Attention& each) { each.selection.first_head = 0; }),
              ElementsAre("attend/selected keys", "attend/pooled keys"));
  EXPECT_THAT(failures([](Attention& each) { each.pool_rate *= 2; }),
              ElementsAre("attend/pooled keys"));
}

TEST_F(Selftest, FindsAStateThatDoesNotDecayBetweenChunks) {
  struct Faulty : CpuRelay {
    using CpuRelay::CpuRelay;
    void launch(const Kernel& kernel) override {
      if (!std::holds_alternative<DecayStates>(kernel.functor)) Relay::launch(kernel);
    }
  };
  Faulty device(cluster);
  EXPECT_THAT(run_on(device, "scan/").failures(),
              ElementsAre("scan/delta rule", "scan/decays by channel", "scan/Mamba-2"));
}

TEST_F(Selftest, FindsAnIndexerThatForgetsWhereItsQueriesStart) {
  struct Faulty : CpuRelay {
    using CpuRelay::CpuRelay;
    void launch(const Kernel& kernel) override {
      Kernel changed = kernel;
      if (auto* score = std::get_if<ScoreKeyBlocks>(&changed.functor)) score->first_query = 0;
      Relay::launch(changed);
    }
  };
  the_failure<Faulty>("select/", "select/blocks");
}

TEST_F(Selftest, FindsRepeatsThatDependOnTheirNumber) {
  struct Faulty : CpuRelay {
    using CpuRelay::CpuRelay;
    void repeat_gemm(const Gemm& first, Repeats repeats) override {
      Relay::repeat_gemm(first, repeats);
      for (Index i = 0; repeats.count == 1 && i < first.c.rows; ++i) flip_last_bit(first.c.at(i));
    }
  };
  the_failure<Faulty>("same bits/s", "same bits/scan heads");
}

TEST_F(Selftest, FindsARepeatThatIsLeftOut) {
  struct Faulty : CpuRelay {
    using CpuRelay::CpuRelay;
    void repeat_gemm(const Gemm& first, Repeats repeats) override {
      --repeats.count;
      Relay::repeat_gemm(first, repeats);
    }
  };
  the_failure<Faulty>("multiply/", "multiply/repeated");
}

TEST_F(Selftest, FindsBitsThatDependOnTheCompany) {
  struct Faulty : CpuRelay {
    using CpuRelay::CpuRelay;
    void gemm(std::span<const Gemm> gemms) override {
      Relay::gemm(gemms);
      for (std::size_t i = 3; i < gemms.size(); i += 4) {
        for (Index row = 0; row < gemms[i].c.rows; ++row) flip_last_bit(gemms[i].c.at(row));
      }
    }
  };
  Faulty device(cluster);
  // That check's sums are exact.
  EXPECT_THAT(run_on(device, "multiply/").failures(), ElementsAre("multiply/ragged depths"));
  EXPECT_THAT(
      run_on(device, "same bits/").failures(),
      ElementsAre("same bits/tile products", "same bits/Hessian strips", "same bits/GPTQ solve"));
}

TEST_F(Selftest, FindsHeadsThatDependOnTheirNumber) {
  struct Faulty : CpuRelay {
    using CpuRelay::CpuRelay;
    void attend(const Attention& attention) override {
      Relay::attend(attention);
      if (attention.queries.rows == attention.head_size)
        flip_last_bit(attention.output.floats().at(0));
    }
  };
  the_failure<Faulty>("same bits/a", "same bits/attention heads");
}

TEST_F(Selftest, FindsLostBytes) {
  struct Faulty : CpuRelay {
    using CpuRelay::CpuRelay;
    Completion exchange(const Messages& messages) override {
      Messages cut = messages;
      for (Message& send : cut.sends) send.bytes = send.bytes.first(send.bytes.size() % 65536);
      return Relay::exchange(cut);
    }
    void all_reduce(std::span<Index> values, Reduction agreement) override {
      if (agreement == Reduction::kSum) values.back() = static_cast<std::int32_t>(values.back());
    }
  };
  the_failure<Faulty>("exchange/", "exchange/large");
  the_failure<Faulty>("agree/", "agree/sum");
}

TEST_F(Selftest, FindsGptqThatOnlyRounds) {
  struct Faulty : CpuRelay {
    using CpuRelay::CpuRelay;
    void launch(const Kernel& kernel) override {
      if (!std::holds_alternative<GptqBlock>(kernel.functor)) Relay::launch(kernel);
    }
  };
  EXPECT_THAT(the_failure<Faulty>("job/GPTQ", "job/GPTQ"), HasSubstr("KL"));
}

TEST_F(Selftest, GoesOnAfterAnError) {
  struct Faulty : CpuRelay {
    using CpuRelay::CpuRelay;
    void launch(const Kernel& kernel) override {
      if (std::holds_alternative<Fill>(kernel.functor))
        throw RunError("memory", "ran out", "add some");
      Relay::launch(kernel);
    }
  };
  Faulty device(cluster);
  const selftest::Results results = run_on(device, "kernel/F");
  EXPECT_THAT(results.failures(), ElementsAre("kernel/Fill"));
  EXPECT_THAT(results.checks.front().detail, HasSubstr("memory: ran out; add some"));
  EXPECT_EQ(results.checks.back().name, "kernel/FindRowThresholds");
}

TEST_F(Selftest, BlamesALateFaultOnItsCheck) {
  struct Faulty : CpuRelay {
    using CpuRelay::CpuRelay;
    void launch(const Kernel& kernel) override {
      broken = std::holds_alternative<FitAffines>(kernel.functor);
      if (!std::holds_alternative<Fill>(kernel.functor)) Relay::launch(kernel);
    }
    Mark mark() override {
      if (broken) throw Fault("GPU", "an illegal address", "run `shardpress selftest`");
      return Relay::mark();
    }
    bool broken = false;
  };
  Faulty device(cluster);
  EXPECT_THAT([&] { run_on(device, "kernel/F"); },
              testing::ThrowsMessage<Fault>(AllOf(
                  StartsWith("check 'kernel/FitAffines': GPU: an illegal address"),
                  HasSubstr("failed before: kernel/Fill"), Not(HasSubstr("shardpress selftest")))));
}

}  // namespace
}  // namespace shardpress
