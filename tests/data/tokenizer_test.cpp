#include "data/tokenizer/tokenizer.h"

#include "data/tokenizer_fixture.h"
#include "support/helpers.h"

namespace shardpress {
namespace {

using testing::AllOf;
using testing::HasSubstr;

Tokenizer load(const std::string& description) {
  const TemporaryFolder folder;
  return Tokenizer(folder.add("tokenizer.json", description));
}

Tokenizer letters(const std::string& settings = "", const std::string& model_settings = "") {
  return load(letters_tokenizer(settings, model_settings));
}

std::string split_at(const std::string& regex) {
  return R"("pre_tokenizer": {"type": "Split", "behavior": "Removed", "pattern": {"Regex": ")" +
         regex + R"("}},)";
}

std::string normalizers(const std::string& stage, Index count) {
  return R"("normalizer": {"type": "Sequence", "normalizers": [)" +
         repeated(stage + ",", count - 1) + stage + "]},";
}

TEST(Tokenizer, MergesByRankAndThenFromTheLeft) {
  EXPECT_EQ(letters().encode("abc"), (Sample{1, 5}));
  EXPECT_EQ(letters().encode("aab"), (Sample{1, 4}));
  EXPECT_EQ(letters().encode("aaaaa"), (Sample{6, 6, 1}));
  EXPECT_EQ(letters().encode(""), Sample{});
}

TEST(Tokenizer, IgnoresMergesOnlyForAWholeWord) {
  const Tokenizer tokenizer = letters("", R"("ignore_merges": true,)");
  EXPECT_EQ(tokenizer.encode("abc"), (Sample{7}));
  EXPECT_EQ(tokenizer.encode("cabc"), (Sample{3, 1, 5}));
}

TEST(Tokenizer, FallsBackOnBytesAndThenOnTheUnknownToken) {
  const std::string unknown = R"("unk_token": "<unk>", "byte_fallback": true,)";
  EXPECT_EQ(letters("", unknown).encode("éxya"), (Sample{12, 13, 9, 9, 1}));
  EXPECT_EQ(letters("", unknown + R"("fuse_unk": true,)").encode("éxya"), (Sample{12, 13, 9, 1}));
  EXPECT_EQ(letters().encode("éxya"), (Sample{1}));
}

TEST(Tokenizer, NeedsItsUnknownTokenOnlyForUnknownText) {
  const Tokenizer tokenizer = letters("", R"("unk_token": "?",)");
  EXPECT_EQ(tokenizer.encode("a"), (Sample{1}));
  EXPECT_THAT(refusal_of([&] { return tokenizer.encode("x"); }), HasSubstr("unk_token '?'"));
}

TEST(Tokenizer, MetaspaceMarksOnlyTheFirstPieceIfAsked) {
  const auto metaspace = [](const std::string& scheme) {
    return letters(kStartToken + (R"("pre_tokenizer": {"type": "Metaspace", "replacement": "_",
                                     "prepend_scheme": ")" +
                                  scheme + "\"},"));
  };
  EXPECT_EQ(metaspace("always").encode("a a<s>a"), (Sample{11, 11, 0, 11}));
  EXPECT_EQ(metaspace("first").encode("a a<s>a"), (Sample{11, 11, 0, 1}));
  EXPECT_EQ(metaspace("never").encode("a a<s>a"), (Sample{1, 11, 0, 1}));
}

TEST(Tokenizer, AddedTokensStripSpacesAndRespectWords) {
  const Tokenizer tokenizer = letters(R"("added_tokens": [
      {"id": 14, "content": "<x>", "lstrip": true},
      {"id": 15, "content": "cc", "single_word": true}],)");
  EXPECT_EQ(tokenizer.encode("a\n\n<x>\n"), (Sample{1, 14, 8}));
  EXPECT_EQ(tokenizer.encode("cc\nacc"), (Sample{15, 8, 1, 3, 3}));
}

TEST(Tokenizer, TheMongolianVowelSeparatorIsNotASpace) {
  const Tokenizer tokenizer = letters(split_at(R"(\\s)"), R"("unk_token": "<unk>",)");
  EXPECT_EQ(tokenizer.encode("a\u2003b\u180Ec"), (Sample{1, 2, 9, 3}));
}

TEST(Tokenizer, MergesAWordOfAMegabyte) {
  // A quadratic search for the best pair would take minutes here.
  EXPECT_EQ(letters().encode(std::string(1 << 20, 'a')), Sample(1 << 19, 6));
}

TEST(Tokenizer, ATextMayGrow32Fold) {
  const std::string doubling =
      R"({"type": "Replace", "pattern": {"String": "c"}, "content": "cc"})";
  const std::string text(10, 'c');
  EXPECT_EQ(letters(normalizers(doubling, 5)).encode(text), Sample(320, 3));
  EXPECT_THAT(refusal_of([&] { return letters(normalizers(doubling, 6)).encode(text); }),
              HasSubstr("limit of 32 times the text's length"));
}

TEST(Tokenizer, RefusesWhatItDoesNotSupportByName) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {R"({"model": {"type": "Unigram", "vocab": [["a", -1.5]]}})", "model: the type Unigram"},
      {letters_tokenizer("", R"("dropout": 0.1,)"), "dropout"},
      {letters_tokenizer("", R"("end_of_word_suffix": "</w>",)"), "end_of_word_suffix"},
      {letters_tokenizer(
           R"("normalizer": {"type": "Sequence", "normalizers": [{"type": "Precompiled"}]},)"),
       "normalizer.normalizers[0]: the type Precompiled"},
      {letters_tokenizer(R"("pre_tokenizer": {"type": "Whitespace"},)"), "the type Whitespace"},
      {letters_tokenizer(R"("post_processor": {"type": "BertProcessing"},)"), "BertProcessing"},
      {letters_tokenizer(split_at(R"(\\h)")), R"(`\h`)"},
      {letters_tokenizer(split_at("[a-z&&b]")), "`&&`"},
      {letters_tokenizer(split_at("a{1,3}+")), "`}+`"},
      {letters_tokenizer(split_at("(?m:.)")), "`(?m:`"},
      {letters_tokenizer(split_at("(a")), "`(a`"},
  };
  for (const auto& refused : cases) {
    EXPECT_THAT(
        refusal_of([&] { return load(refused.first); }),
        AllOf(HasSubstr(refused.second), HasSubstr("not supported"), HasSubstr("input_ids")));
  }
}

TEST(Tokenizer, RefusesADamagedFile) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {letters_tokenizer().substr(0, 50), "is not valid JSON at byte 51"},
      {"version https://git-lfs.github.com/spec/v1\n", "placeholder"},
      {"[]", "is not an object"},
      {"{}", "lacks `model`"},
      {std::string(1000, '['), "limit of 128 levels of nesting"},
      {letters_tokenizer(normalizers(R"({"type": "NFC"})", 129)), "limit of 128 stages"},
      {letters_tokenizer(R"("pre_tokenizer": {"type": "Metaspace", "replacement": "__"},)"),
       "replacement is not one character"},
      {R"({"model": {"type": "BPE"}})", "model has no vocabulary"},
      {R"({"model": {"vocab": {"a": -1}, "merges": []}})", R"(gives "a" no valid id)"},
      {R"({"model": {"vocab": {"a": 0}, "merges": ["a a"]}})", "merge with 'aa'"},
      {R"({"model": {"vocab": {"a": 0}, "merges": [["a"]]}})", "merges[0] is not two tokens"},
      {letters_tokenizer("", R"("fuse_unk": "yes",)"), "model.fuse_unk is not true or false"},
  };
  for (const auto& refused : cases) {
    EXPECT_THAT(refusal_of([&] { return load(refused.first); }),
                AllOf(HasSubstr("tokenizer.json: "), HasSubstr(refused.second)));
  }
}

}  // namespace
}  // namespace shardpress
