#include "tools/commands/commands.hpp"

int main(int argc, char** argv) {
  using namespace step5::commands;
  const std::vector<step5::Subcommand> subcommands{
      {"conform", conform},       {"synth", synth},
      {"record", record},         {"check", check},
      {"merge", merge},           {"diff", diff},
      {"bisect", bisect},         {"certify", certify},
      {"serve", serve},           {"import", import_dump},
      {"vectors", vectors},       {"check-op", check_op},
      {"inspect", inspect},       {"convert", convert},
      {"matrix", matrix},         {"bench", bench},
      {"tokenize", tokenize},     {"frame", frame},
      {"parse", parse},           {"tile", tile},
      {"generate", generate},     {"text-cases", text_cases},
      {"check-text", check_text}, {"check-weights", check_weights},
  };
  return step5::run_program(argc, argv, subcommands);
}
