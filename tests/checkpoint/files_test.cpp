// Safetensors files, and the layouts of the matrices in them.
#include <unistd.h>

#include "checkpoint/file_weights.h"
#include "checkpoint/fixtures.h"
#include "checkpoint/new_folder.h"
#include "checkpoint/output_file.h"
#include "checkpoint/shard_writer.h"

namespace moerun::fixtures {
namespace {

namespace fs = std::filesystem;
using Values = std::vector<float>;
using Bytes = std::vector<std::uint8_t>;

constexpr const char* kSingle = "model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";
constexpr const char* kFirst = "model-00001-of-00002.safetensors";
constexpr const char* kSecond = "model-00002-of-00002.safetensors";

class Safetensors : public ::testing::Test {
 protected:
  void write_shards() const {
    folder.write(kFirst, safetensors_file({{"a", counting({2, 3})}}));
    folder.write(kSecond, safetensors_file({{"b", counting({1}, 7)}}));
  }
  void write_index(const std::string& file_of_b) const {
    folder.write(kIndex, std::string(R"({"weight_map": {"a": ")") + kFirst + R"(", "b": ")" +
                             file_of_b + "\"}}");
  }
  [[nodiscard]] auto refused(std::initializer_list<std::string_view> parts) const {
    return fails_with([this] { open_tensors(folder.path()); }, parts);
  }

  Folder folder;
};

TEST_F(Safetensors, NamesAFileCutAtAnyLength) {
  const std::string whole = safetensors_file({{"a", counting({3})}, {"b", counting({2})}});
  for (std::size_t length = 0; length < whole.size(); ++length) {
    folder.write(kSingle, whole.substr(0, length));
    ASSERT_TRUE(refused({kSingle, "cut short"})) << length;
  }
}

TEST_F(Safetensors, ChecksEachEntry) {
  const std::map<std::string, std::string_view> complaints = {
      {R"(3)", "lacks a valid"},
      {R"({"dtype": "F32", "shape": [-1], "data_offsets": [0, 4]})", "lacks a valid"},
      {R"({"dtype": "F32", "shape": [1], "data_offsets": [0]})", "lacks a valid"},
      {R"({"dtype": "F5", "shape": [1], "data_offsets": [0, 4]})", "F5"},
      {R"({"dtype": "F32", "shape": [3], "data_offsets": [0, 4]})", "needs 12 bytes"},
      {R"({"dtype": "F32", "shape": [1], "data_offsets": [4, 0]})", "needs 4 bytes"},
      {R"({"dtype": "F4", "shape": [3], "data_offsets": [0, 1]})", "needs 1.5 bytes"},
      {R"({"dtype": "F32", "shape": [1], "data_offsets": [4, 8]})", "has a gap before it"},
      {R"({"dtype": "F32", "shape": [1], "data_offsets": [2, 6]},
          "a": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]})",
       "overlaps"},
  };
  for (const auto& [entry, complaint] : complaints) {
    folder.write(kSingle, safetensors_file(R"({"bad": )" + entry + "}", "12345678"));
    EXPECT_TRUE(refused({kSingle, "tensor bad", complaint}));
  }
}

TEST_F(Safetensors, ChecksTheIndexAgainstTheShards) {
  write_shards();
  write_index(kFirst);
  EXPECT_TRUE(refused({kFirst, "lacks tensor b"}));
  folder.write(kIndex, "{}");
  EXPECT_TRUE(refused({kIndex, "weight_map"}));
}

class Layouts : public ::testing::Test {
 protected:
  // What it returns has outlived its source.
  Linear read(MatrixShape shape, Layout fallback = {}, bool biased = false) {
    folder.write("config.json", config);
    folder.write(kSingle, safetensors_file(tensors));
    FileWeights files(folder.path(), Config(folder.path() / "config.json"));
    Linear result = files.linear({"l.", "m", shape, Role::up, biased, std::move(fallback)});
    files.check_all_used();
    return result;
  }

  // One row of 64 four-bit codes 0, 1, ... 15, 0, ... that stand for bias - 2 * code.
  void add_q4(const std::string& module, float bias = 3) {
    const std::vector<std::uint64_t> codes(4, 0xfedcba9876543210);
    tensors[module + ".weight"] = tensor_of("U32", {1, 8}, codes);
    tensors[module + ".scales"] = counting({1, 1}, -2);
    tensors[module + ".biases"] = counting({1, 1}, bias);
  }

  auto q4_refused(std::initializer_list<std::string_view> parts) {
    return fails_with([this] { read({1, 1, 64}); }, parts);
  }

  Folder folder;
  std::string config = R"({"quantization": {"bits": 4, "group_size": 64}})";
  TestTensors tensors;
};

TEST_F(Layouts, EachFloatType) {
  using Halves = std::vector<std::uint16_t>;
  tensors["l.m.weight"] = tensor_of("F16", {1, 3}, Halves{0x3e00, 0xc000, 0x0001});
  EXPECT_EQ(values_of(*read({1, 1, 3}).weight), (Values{1.5F, -2, 0x1p-24F}));
  tensors["l.m.weight"] = tensor_of("BF16", {1, 2}, Halves{0x3fc0, 0xc000});
  EXPECT_EQ(values_of(*read({1, 1, 2}).weight), (Values{1.5F, -2}));
  tensors["l.m.weight"].type = "I16";
  EXPECT_TRUE(fails_with([&] { read({1, 1, 2}); }, {kSingle, "l.m.weight", "I16"}));
}

TEST_F(Layouts, StackedAndPerExpert) {
  tensors = {{"l.m.weight", counting({2, 1, 2})}, {"l.m.bias", counting({2, 1}, 8)}};
  const Linear stacked = read({2, 1, 2}, ModulePerExpert{"e", "w"}, true);
  tensors = {{"l.e.0.w.weight", counting({1, 2})},
             {"l.e.1.w.weight", counting({1, 2}, 2)},
             {"l.e.0.w.bias", counting({1}, 8)},
             {"l.e.1.w.bias", counting({1}, 9)}};
  for (const Linear& linear : {stacked, read({2, 1, 2}, ModulePerExpert{"e", "w"}, true)}) {
    EXPECT_EQ(values_of(*linear.weight, 1), (Values{2, 3}));
    EXPECT_EQ(linear.bias, (Values{8, 9}));
  }
}

TEST_F(Layouts, QuantizedPerExpert) {
  add_q4("l.e.0.w");
  add_q4("l.e.1.w", 100);
  EXPECT_EQ(values_of(*read({2, 1, 64}, ModulePerExpert{"e", "w"}).weight, 1)[17], 98);
  tensors["l.e.1.w.weight"] = counting({1, 64});
  tensors.erase("l.e.1.w.scales");
  EXPECT_TRUE(
      fails_with([&] { read({2, 1, 64}, ModulePerExpert{"e", "w"}); }, {"l.e.1.w", "same format"}));
}

TEST_F(Layouts, SharesOfAFusedStack) {
  struct Case {
    RowShare share;
    Values rows;
    Values transposed;
    Values bias;
  };
  tensors["l.f_bias"] = counting({2, 4});
  for (const Case& test :
       {Case{RowShare::first_half, {8, 9, 10, 11}, {8, 12, 9, 13}, {0, 1, 4, 5}},
        {RowShare::second_half, {12, 13, 14, 15}, {10, 14, 11, 15}, {2, 3, 6, 7}},
        {RowShare::even, {8, 9, 12, 13}, {8, 12, 10, 14}, {0, 2, 4, 6}},
        {RowShare::odd, {10, 11, 14, 15}, {9, 13, 11, 15}, {1, 3, 5, 7}}}) {
    tensors["l.f"] = counting({2, 4, 2});
    const Linear plain = read({2, 2, 2}, FusedStack{"f", test.share}, true);
    EXPECT_EQ(values_of(*plain.weight, 1), test.rows);
    EXPECT_EQ(plain.bias, test.bias);
    tensors["l.f"] = counting({2, 2, 4});
    const Linear transposed = read({2, 2, 2}, FusedStack{"f", test.share, true}, true);
    EXPECT_EQ(values_of(*transposed.weight, 1), test.transposed);
  }
}

TEST_F(Layouts, CodesCrossBytesAndWords) {
  for (const int bits : {2, 3, 5, 6}) {
    Bytes codes(4 * bits);
    Values expected;
    for (int i = 0; i < 32; ++i) {
      const int code = (i * 11 + 5) % (1 << bits);
      for (int bit = 0; bit < bits; ++bit) {
        codes[(i * bits + bit) / 8] |= (code >> bit & 1) << (i * bits + bit) % 8;
      }
      expected.push_back(2 * code - 1);
    }
    config = R"({"quantization": {"group_size": 32, "bits": )" + std::to_string(bits) + "}}";
    tensors = {{"l.m.weight", tensor_of("U32", {1, bits}, codes)},
               {"l.m.scales", counting({1, 1}, 2)},
               {"l.m.biases", counting({1, 1}, -1)}};
    EXPECT_EQ(values_of(*read({1, 1, 32}).weight), expected) << bits;
  }
}

TEST_F(Layouts, Mxfp8) {
  Bytes codes{0x01, 0x08, 0x39, 0xfe};
  codes.resize(32);
  config = R"({"quantization": {"mode": "mxfp8"}})";
  tensors = {{"l.m.weight", tensor_of("U32", {1, 8}, codes)},
             {"l.m.scales", tensor_of("F8_E8M0", {1, 1}, Bytes{128})}};
  Values expected{0x1p-8F, 0x1p-5F, 2.25F, -896};
  expected.resize(32);
  EXPECT_EQ(values_of(*read({1, 1, 32}).weight), expected);
}

TEST_F(Layouts, Nvfp4) {
  config = R"({"quantization": {"mode": "nvfp4"}})";
  tensors = {{"l.m.weight", tensor_of("U32", {1, 4}, Bytes(16, 0xf1))},
             {"l.m.scales", tensor_of("F8_E4M3", {1, 2}, Bytes{0x3c, 0x03})}};
  const Values values = values_of(*read({1, 1, 32}).weight);
  EXPECT_EQ(values[14], 0.75F);
  EXPECT_EQ(values[15], -9);
  EXPECT_EQ(values[16], 3 * 0x1p-10F);
  tensors["l.m.global_scale"] = counting({1});
  EXPECT_TRUE(fails_with([&] { read({1, 1, 32}); }, {"l.m.global_scale", "whole-tensor scale"}));
}

TEST_F(Layouts, Mxfp4Blocks) {
  Bytes blocks(32);
  blocks[0] = 0x02;
  blocks[16] = 0xf1;
  tensors = {{"l.f_blocks", tensor_of("U8", {1, 2, 1, 16}, blocks)},
             {"l.f_scales", tensor_of("U8", {1, 2, 1}, Bytes{0, 129})}};
  EXPECT_EQ(values_of(*read({1, 1, 32}, FusedStack{"f", RowShare::even, true}).weight)[0],
            0x1p-127F);
  const Values odd = values_of(*read({1, 1, 32}, FusedStack{"f", RowShare::odd, true}).weight);
  EXPECT_EQ(odd[0], 2);
  EXPECT_EQ(odd[1], -24);
}

TEST_F(Layouts, AffineCodesRunFromTheLowNibble) {
  add_q4("l.m");
  const MatrixPtr matrix = read({1, 1, 64}).weight;
  EXPECT_EQ(matrix->format(), Format::affine(4, 64, FloatType::f32));
  const Values values = values_of(*matrix);
  for (int i = 0; i < 64; ++i) {
    EXPECT_EQ(values[i], 3 - 2 * (i % 16));
  }
}

TEST_F(Layouts, SpellingsOfAnOverride) {
  add_q4("l.m");
  for (const char* text : {
           R"({"quantization": {"mode": "mxfp4", "group_size": 32, "l.m": {"bits": 4}}})",
           R"({"quantization": {"bits": 3, "l.m": {"bits": 4, "group_size": null}}})",
           R"({"quantization": {"bits": 4, "group_size": 64, "l.m": true}})",
           R"({"quantization": null, "quantization_config": {"bits": 4, "group_size": 64}})",
       }) {
    config = text;
    EXPECT_EQ(format_name(read({1, 1, 64}).weight->format()), "q4") << text;
  }
}

TEST_F(Layouts, TheBlockMustAgreeWithTheTensors) {
  add_q4("l.m");
  const std::map<std::string, std::string_view> complaints = {
      {R"({"bits": 8})", "l.m.weight has shape [1, 8], but config.json calls for [1, 16] in q8"},
      {R"({"group_size": 32})", "l.m.scales has shape [1, 1]"},
      {R"({"group_size": 128})", "do not divide"},
      {R"({"bits": 7})", "quantization.bits is 7, but the supported formats are q2"},
      {R"({"l.m": {"group_size": 16}})", "quantization.l.m.group_size is 16"},
      {R"({"mode": "nf4"})", R"(quantization.mode is "nf4")"},
      {R"({"mode": "nvfp4", "group_size": 32})", "quantization.group_size is 32"},
      {R"({"l.m": false})", "quantization.l.m is false"},
      {"null", "quantization is missing"},
  };
  for (const auto& [block, complaint] : complaints) {
    config = R"({"quantization": )" + block + "}";
    EXPECT_TRUE(q4_refused({"config.json", complaint}));
  }
  config = R"({"quantization_config": {"quant_method": "bitsandbytes", "bits": 4}})";
  EXPECT_TRUE(q4_refused({"quant_method", "bitsandbytes"}));
  config = R"({"quantization": {"l.m": true}})";
  tensors.erase("l.m.scales");
  EXPECT_TRUE(q4_refused({"calls for tensor l.m.scales"}));
  tensors = {{"l.m.weight", counting({1, 64})}};
  EXPECT_TRUE(q4_refused({"no scales"}));
}

TEST_F(Layouts, ATransposedStackOfSeveralBands) {
  constexpr int kStoredRows = 400'000;
  tensors["l.f"] = counting({2, 3, kStoredRows});
  const MatrixShape shape{2, kStoredRows / 2, 3};
  const MatrixPtr odd = read(shape, FusedStack{"f", RowShare::odd, true}).weight;
  const MatrixPtr second = read(shape, FusedStack{"f", RowShare::second_half, true}).weight;
  for (const int expert : {1, 0}) {
    const Values of_odd = values_of(*odd, expert);
    const Values of_second = values_of(*second, expert);
    for (int i = 0; i < shape.rows * 3; ++i) {
      const int column_start = (expert * 3 + i % 3) * kStoredRows;
      ASSERT_EQ(of_odd[i], column_start + 2 * (i / 3) + 1);
      ASSERT_EQ(of_second[i], column_start + shape.rows + i / 3);
    }
  }
}

TEST_F(Layouts, AFileIsNeverResidentAndMayBeCut) {
  tensors["l.m.weight"] = counting({1024, 1024});
  const MatrixPtr matrix = read({1, 1024, 1024}).weight;
  EXPECT_EQ(values_of(*matrix).back(), 1024 * 1024 - 1);
  EXPECT_EQ(read_file("/proc/self/maps").find(kSingle), std::string::npos);
  fs::resize_file(folder.path() / kSingle, 100'000);
  EXPECT_TRUE(fails_with([&] { values_of(*matrix); }, {kSingle, "was cut while"}));
}

TEST(OutputFile, NeverTakesAStandardStreamsNumber) {
  const Folder folder;
  const int saved = dup(STDIN_FILENO);
  close(STDIN_FILENO);
  const OutputFile file(folder.path() / "out", IfExists::fail);
  EXPECT_EQ(write(STDIN_FILENO, "message", 7), -1);
  file.write_at(0, "data");
  dup2(saved, STDIN_FILENO);
  close(saved);
  EXPECT_EQ(read_file(folder.path() / "out"), "data");
}

TEST(Shards, HoldWhatWasWritten) {
  const MatrixShape shape{3, 9000, 128};  // An expert takes two tasks.
  std::vector<OutputTensor> tensors;
  for (const Format& format :
       {Format::floats(FloatType::bf16), Format::affine(3), Format::nvfp4()}) {
    const std::string module = format_name(format);
    tensors.push_back(
        {module + ".weight", {3, 9000, 128}, synthetic_matrix(module, shape, format, {1, 1})});
  }
  const Folder folder;
  write_shards(folder.path(), tensors, [](const std::string&, std::int64_t) {}, 4'000'000);
  EXPECT_TRUE(
      open_tensors(folder.path()).at("nvfp4.scales").file.ends_with("00002-of-00002.safetensors"));
  folder.write("config.json", R"({"quantization": {"bits": 3, "nvfp4": {"mode": "nvfp4"}}})");
  FileWeights files(folder.path(), Config(folder.path() / "config.json"));
  for (const OutputTensor& tensor : tensors) {
    const Linear read = files.linear(
        {.scope = "", .module = tensor.values->name(), .shape = shape, .fallback = FusedStack{}});
    EXPECT_EQ(values_of(*read.weight, 2), values_of(*tensor.values, 2)) << tensor.name;
  }
  files.check_all_used();
}

TEST(NewFolder, IsRefusedOnADiskWithoutRoom) {
  const Folder folder;
  const auto start = [&] { NewFolder(folder.path() / "out", std::int64_t{1} << 60); };
  EXPECT_TRUE(fails_with(start, {"out needs 1152921504.61 GB", "B free"}));
  EXPECT_TRUE(fs::is_empty(folder.path()));
}

TEST_F(Layouts, AnUnusedTensorIsAnError) {
  add_q4("l.m");
  tensors["l.m.bias"] = counting({1});
  EXPECT_TRUE(q4_refused({kSingle, "l.m.bias has no place"}));
}

}  // namespace
}  // namespace moerun::fixtures
