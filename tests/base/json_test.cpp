#include <nlohmann/json.hpp>

#include "base/files.h"
#include "checkpoint/fixtures.h"

namespace moerun::fixtures {
namespace {

TEST(ParseJson, KeepsTypesAndOrderAndTheLastOfARepeatedKey) {
  const char* const text =
      R"({"b": 1, "a": [-2, 3.0, null, true, {}, [], "\u00e9"], "b": {"": 4}})";
  EXPECT_EQ(parse_json(text, "it").dump(), R"({"b":{"":4},"a":[-2,3.0,null,true,{},[],"é"]})");
  EXPECT_EQ(parse_json(" 18446744073709551615 ", "it").dump(), "18446744073709551615");
}

TEST(ParseJson, SaysWhereTheFaultIsAndQuotesNoText) {
  const auto parse = [] { parse_json("[1,\n\"private \xff", "it"); };
  EXPECT_TRUE(fails_with(parse, {"it is not valid JSON", "line 2, column 10"}));
  EXPECT_FALSE(fails_with(parse, {"private"}));
}

TEST(ReadJsonFile, GivesPythonsFloatsTheFormThatTransformersWrites) {
  const Folder folder;
  folder.write("a.json", R"([NaN,-Infinity,Infinity,"NaN \" NaN \\",NaN])");
  EXPECT_EQ(read_json_file(folder.path() / "a.json").dump(),
            R"([{"__float__":"NaN"},{"__float__":"-Infinity"},{"__float__":"Infinity"},)"
            R"("NaN \" NaN \\",{"__float__":"NaN"}])");
}

TEST(ReadFile, ReportsAReadThatFails) {
  EXPECT_TRUE(fails_with([] { read_file("/proc/self/mem"); }, {"cannot read /proc/self/mem"}));
}

}  // namespace
}  // namespace moerun::fixtures
