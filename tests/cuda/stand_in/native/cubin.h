// Reads each kernel's registers and stack from a cubin. PTX doesn't say: its own are unlimited.
#pragma once

#include <elf.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <string>

struct Usage {
  size_t registers = 0, stack_bytes = 0;  // of one thread
};
using Usages = std::map<std::string, Usage>;

inline bool is_cubin(const char* image) { return !std::strncmp(image, ELFMAG, SELFMAG); }

inline Usages usages(const char* cubin) {
  constexpr uint32_t kAttributes = SHT_LOPROC;
  constexpr uint8_t kSized = 4, kFrameSize = 0x11, kRegisterCount = 0x2f;
  struct Attribute {
    uint8_t format, kind;
    uint16_t size;
    uint32_t symbol, value;
  };
  const auto* header = reinterpret_cast<const Elf64_Ehdr*>(cubin);
  const auto* sections = reinterpret_cast<const Elf64_Shdr*>(cubin + header->e_shoff);
  Usages found;
  for (const Elf64_Shdr* section = sections; section < sections + header->e_shnum; ++section) {
    if (section->sh_type != kAttributes) continue;
    const Elf64_Shdr& table = sections[section->sh_link];
    const auto* symbols = reinterpret_cast<const Elf64_Sym*>(cubin + table.sh_offset);
    const char* names = cubin + sections[table.sh_link].sh_offset;
    for (size_t at = 0; at < section->sh_size;) {
      const auto* entry = reinterpret_cast<const Attribute*>(cubin + section->sh_offset + at);
      if (entry->kind == kRegisterCount || entry->kind == kFrameSize) {
        Usage& usage = found[names + symbols[entry->symbol].st_name];
        (entry->kind == kFrameSize ? usage.stack_bytes : usage.registers) = entry->value;
      }
      at += 4 + (entry->format == kSized ? entry->size : 0);
    }
  }
  return found;
}
