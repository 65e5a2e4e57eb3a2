#include "tools/commands/commands.hpp"

int main(int argc, char** argv) {
  using namespace step5::commands;
  const std::vector<step5::Subcommand> subcommands{
      {"check", check},
      {"record", record},
      {"synth", synth},
  };
  return step5::run_program(argc, argv, subcommands);
}
