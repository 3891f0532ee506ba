// The part of `moerun trace` that tests/oracle/check.py uses, without the libraries of the whole
// program, which a cross compiler lacks. It always runs the neon tier.
#include <fstream>
#include <iostream>
#include <iterator>
#include <map>
#include <sstream>

#include "backend/device.h"
#include "cli/npy_writer.h"
#include "engine/teacher_forcing.h"
#include "model/load.h"

namespace moerun {
namespace {

using Flags = std::map<std::string, std::string>;

int number(const Flags& flags, const std::string& name, int otherwise) {
  return flags.contains(name) ? std::stoi(flags.at(name)) : otherwise;
}

// A sequence for each line.
std::vector<std::vector<TokenId>> read_ids(const std::string& path) {
  std::vector<std::vector<TokenId>> sequences;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    sequences.emplace_back(std::istream_iterator<TokenId>(words), std::istream_iterator<TokenId>());
  }
  return sequences;
}

void trace(const Flags& flags) {
  const auto sequences = read_ids(flags.at("--ids"));
  const ForcingSchedule schedule{number(flags, "--prefill", 0), number(flags, "--width", 1),
                                 number(flags, "--batch", 1)};
  Demand demand = forcing_demand(sequences, schedule);
  demand.context = std::stoi(flags.at("--context"));
  const ModelDescription model =
      load_checkpoint(Checkpoint(flags.at("trace")), std::nullopt, *demand.context);
  const Device device = find_device(flags.at("--device"));
  const Capacity capacity = plan_capacity(device, model, demand);
  const auto backend =
      make_backend(device, model, capacity, make_policy(device.kind, Tier::neon, {}));

  std::vector<std::int64_t> first_rows{0};
  for (const std::vector<TokenId>& tokens : sequences) {
    first_rows.push_back(first_rows.back() + std::ssize(tokens));
  }
  cli::NpyWriter file(flags.at("--logits"), first_rows.back(), model.vocab_size);
  force_tokens(*backend, capacity, model.vocab_size, sequences, schedule,
               [&](int sequence, int position, std::span<const float> logits) {
                 file.write_row(first_rows[sequence] + position, logits);
                 return true;
               });
  file.close();
}

}  // namespace
}  // namespace moerun

int main(int count, char** words) {
  try {
    moerun::Flags flags;
    for (int index = 1; index + 1 < count; index += 2) {
      flags[words[index]] = words[index + 1];
    }
    moerun::trace(flags);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
