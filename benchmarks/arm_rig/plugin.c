// A QEMU TCG plugin that prints how many guest instructions ran since the guest last called getsid(MARKER).
// conda-forge's QEMU has no plugin header, so the parts of plugin API version 4 that it uses are declared here.
#include <inttypes.h>
#include <stdio.h>

#define SYS_GETSID_AARCH64 156
#define MARKER 0x4d464954
#define INLINE_ADD_U64 0

typedef struct { void *scoreboard; size_t offset; } Counter;

void *qemu_plugin_scoreboard_new(size_t element_size);
uint64_t qemu_plugin_u64_sum(Counter counter);
size_t qemu_plugin_tb_n_insns(const void *block);
void qemu_plugin_register_vcpu_tb_exec_inline_per_vcpu(void *block, int op, Counter counter, uint64_t amount);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t plugin_id, void (*callback)(uint64_t, void *));
void qemu_plugin_register_vcpu_syscall_cb(uint64_t plugin_id, void *callback);

int qemu_plugin_version = 4;
static Counter executed;
static uint64_t executed_at_marker;

// An inline addition is several times faster than a callback for each block.
static void on_translation(uint64_t plugin_id, void *block) {
  qemu_plugin_register_vcpu_tb_exec_inline_per_vcpu(block, INLINE_ADD_U64, executed, qemu_plugin_tb_n_insns(block));
}

static void on_syscall(uint64_t plugin_id, unsigned vcpu_index, int64_t number, uint64_t first_argument) {
  if (number == SYS_GETSID_AARCH64 && first_argument == MARKER) {
    uint64_t total = qemu_plugin_u64_sum(executed);
    printf("%" PRIu64 "\n", total - executed_at_marker);
    fflush(stdout);
    executed_at_marker = total;
  }
}

int qemu_plugin_install(uint64_t plugin_id, const void *info, int argc, char **argv) {
  executed.scoreboard = qemu_plugin_scoreboard_new(sizeof(uint64_t));
  qemu_plugin_register_vcpu_tb_trans_cb(plugin_id, on_translation);
  qemu_plugin_register_vcpu_syscall_cb(plugin_id, on_syscall);
  return 0;
}
