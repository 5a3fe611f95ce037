// Reports what watched processes do. It works with tracepoints alone; hooks.c adds what they cannot see.
// records.py defines the constants in capitals, and reads `struct head`.
#include <linux/binfmts.h>
#include <linux/cred.h>
#include <linux/fdtable.h>
#include <linux/fs.h>
#include <linux/fs_struct.h>
#include <linux/magic.h>
#include <linux/mount.h>
#include <linux/sched/signal.h>

#define FIELD(type, pointer, name) ({ \
    typeof(((struct type *)0)->name) value; \
    bpf_probe_read_kernel(&value, sizeof(value), (char *)(pointer) + offsetof(struct type, name)); \
    value; })
// Keeps the compiler from dropping a mask that the verifier needs.
#define BOUND(number, mask) ({ u64 bounded = (number); asm volatile("" : "+r"(bounded)); bounded & (mask); })
#define ROOM 16384
#define DEEPEST 64
#define MAX_PROFILE_NAME 64
#define MAX_ROUTINE_NAME 200
#define CHANGING_FLAGS (O_ACCMODE | O_CREAT | O_TRUNC)

// The start of the kernel's private `struct mount`, unchanged since Linux 3.13.
struct mount_start {
    struct hlist_node hash;
    void *parent;
    struct dentry *mountpoint;
    struct vfsmount mnt;
};

struct head {
    u64 time;
    s64 result;
    u64 detail;
    u32 pid, tid, ppid, uid, ses;
    u16 kind, marks, label, syscall;
    // Where each part of the data ends: a folder, a name in it, and the same for a second file.
    u16 ends[4];
    u32 used;
    char comm[16];
};
struct record { struct head head; char data[ROOM + PATH_MAX]; };
// A process that has only asked for a profile is not active until its exec.
struct watch { u16 active, label, next_label; };
// Which argument is what, counted from 1.
struct shape { u8 kind, folder, name, folder2, name2, detail; };
struct name { char text[NAME_SIZE]; };
struct comm { char text[16]; };
struct read { u64 pid, program, address, inode; };

BPF_RINGBUF_OUTPUT(records, RING_PAGES);
BPF_ARRAY(counts, u64, COUNTERS);
// When each process last read each of root's files.
BPF_TABLE("lru_hash", struct read, u64, last_reads, 8192);
BPF_HASH(watched, u32, struct watch, MAX_WATCHED);
BPF_HASH(profiles, struct name, u16, 1024);
BPF_HASH(agent_programs, struct comm, u8, 64);
BPF_HASH(log_names, struct name, u8, 1024);
BPF_HASH(log_folders, u64, u8, 4096);
BPF_ARRAY(shapes, struct shape, 2 * COMPAT_OFFSET);
// Threads whose present syscall a hook has reported, and whether its result is still wanted.
BPF_TABLE("lru_hash", u32, u8, reported, 4096);
// A hook can be preempted by another, so each kind of record is built in its own buffer.
BPF_PERCPU_ARRAY(scratch, struct record, 2 * KINDS);

static __always_inline int count(int counter) {
    u64 *total = counts.lookup(&counter);
    if (total) __sync_fetch_and_add(total, 1);
    return 0;
}

// Returns whether a name is in one of the system's folders, with no `..` and no part that a secret may have.
static __always_inline bool is_routine_name(const char *name) {
    if (!(IN_ROUTINE_FOLDER)) return false;
    u32 last = 0;
#pragma clang loop unroll(disable)
    for (int at = 0; at < MAX_ROUTINE_NAME; at++) {
        if (!name[at]) return true;
        last = last << 8 | (u8)name[at];
        if ((u16)last == NAMED_HIDDEN || last == NAMED_KEY) return false;
    }
    return false;
}

static __always_inline struct watch *active_watch(void) {
    u32 pid = bpf_get_current_pid_tgid() >> 32;
    struct watch *watch = watched.lookup(&pid);
    return watch && watch->active ? watch : NULL;
}

static __always_inline struct record *begin(struct watch *watch, u16 kind, u16 marks, s64 result) {
    int slot = marks & FROM_HOOK ? KINDS + kind : kind;
    struct record *record = scratch.lookup(&slot);
    if (!record) return NULL;
    u64 task = bpf_get_current_task(), ids = bpf_get_current_pid_tgid();
    __builtin_memset(&record->head, 0, sizeof(record->head));
    record->head.time = bpf_ktime_get_boot_ns();
    record->head.result = result;
    record->head.pid = ids >> 32;
    record->head.tid = ids;
    void *parent = FIELD(task_struct, task, real_parent);
    record->head.ppid = FIELD(task_struct, parent, tgid);
    record->head.uid = bpf_get_current_uid_gid();
#ifdef CONFIG_AUDIT
    record->head.ses = FIELD(task_struct, task, sessionid);
#else
    record->head.ses = -1;
#endif
    record->head.kind = kind;
    record->head.marks = marks;
    record->head.label = watch->label;
    bpf_get_current_comm(record->head.comm, sizeof(record->head.comm));
    return record;
}

static __always_inline void send(struct record *record) {
    u64 size = sizeof(struct head) + BOUND(record->head.used, 2 * ROOM - 1);
    // The reader polls, so no watched process pays for waking it.
    if (size > sizeof(*record) || records.ringbuf_output(record, size, BPF_RB_NO_WAKEUP)) count(LOST);
}

static __always_inline void add_text(struct record *record, int part, const void *text, bool is_users) {
    if (record->head.used >= ROOM) {
        record->head.marks |= CUT << part;
        return;
    }
    char *to = record->data + BOUND(record->head.used, ROOM - 1);
    long size = is_users ? bpf_probe_read_user_str(to, PATH_MAX, text) : bpf_probe_read_kernel_str(to, PATH_MAX, text);
    if (size > 0) record->head.used += size;
    record->head.ends[part] = record->head.used;
}

// Adds a path's names from the last to the first. bpf_d_path is allowed in very few places.
static __always_inline void add_path(struct record *record, int part, void *mnt, void *dentry) {
    record->head.marks |= WALKED << part;
#pragma clang loop unroll(disable)
    for (int depth = 0; depth < DEEPEST; depth++) {
        if (dentry == FIELD(vfsmount, mnt, mnt_root)) {
            char *mount = (char *)mnt - offsetof(struct mount_start, mnt);
            char *above = FIELD(mount_start, mount, parent);
            if (above == mount) return;
            dentry = FIELD(mount_start, mount, mountpoint);
            mnt = above + offsetof(struct mount_start, mnt);
            continue;
        }
        add_text(record, part, FIELD(dentry, dentry, d_name.name), false);
        void *parent = FIELD(dentry, dentry, d_parent);
        if (parent == dentry) return;
        dentry = parent;
    }
    record->head.marks |= CUT << part;
}

static __always_inline void *file_of(int descriptor) {
    void *files = FIELD(task_struct, bpf_get_current_task(), files), *file = NULL;
    void *table = FIELD(files_struct, files, fdt);
    if ((u32)descriptor < FIELD(fdtable, table, max_fds))
        bpf_probe_read_kernel(&file, sizeof(file), FIELD(fdtable, table, fd) + (u32)descriptor);
    return file;
}

static __always_inline void add_folder(struct record *record, int part, int descriptor) {
    char *holder = descriptor == AT_FDCWD ? (void *)FIELD(task_struct, bpf_get_current_task(), fs) : file_of(descriptor);
    if (!holder) return;
    char *path = holder + (descriptor == AT_FDCWD ? offsetof(struct fs_struct, pwd) : offsetof(struct file, f_path));
    add_path(record, part, FIELD(path, path, mnt), FIELD(path, path, dentry));
}

static __always_inline void describe_file(struct record *record, void *file) {
    void *inode = FIELD(file, file, f_inode);
    record->head.detail = FIELD(file, file, f_flags) | (S_ISDIR(FIELD(inode, inode, i_mode)) ? O_DIRECTORY : 0);
    if (FIELD(file, file, f_mode) & FMODE_CREATED) record->head.marks |= CREATED;
}

static __always_inline void add_address(struct record *record, const void *address, u64 size, bool is_users) {
    size = BOUND(size > 128 ? 128 : size, 255);
    if (!(is_users ? bpf_probe_read_user(record->data, size, address) : bpf_probe_read_kernel(record->data, size, address)))
        record->head.used = record->head.ends[1] = size;
}

// Returns the process's watch, which is new and not yet active if it had none.
static __always_inline struct watch *own_watch(void) {
    u32 pid = bpf_get_current_pid_tgid() >> 32;
    struct watch fresh = {};
    if (pid == READER_PID) return NULL;
    watched.insert(&pid, &fresh);
    struct watch *watch = watched.lookup(&pid);
    if (!watch) count(LOST);
    return watch;
}

// aa-exec and systemd ask for a profile by writing "exec NAME" to /proc/self/attr. That comes before the exec,
// so not even the shortest-lived tree is missed.
static __always_inline void note_profile(int descriptor, const char *text, u64 size) {
    if (size > sizeof("changeprofile") + NAME_SIZE - 1) return;
    void *file = file_of(descriptor), *inode = FIELD(file, file, f_inode), *system = FIELD(inode, inode, i_sb);
    if (FIELD(super_block, system, s_magic) != PROC_SUPER_MAGIC) return;
    void *dentry = FIELD(file, file, f_path.dentry);
    u64 attribute = 0;
    bpf_probe_read_kernel_str(&attribute, sizeof(attribute), FIELD(dentry, dentry, d_name.name));
    bool at_exec = attribute == NAMED_EXEC;
    u64 skipped = at_exec ? sizeof("exec") : sizeof("changeprofile");
    struct name name = {};
    if ((!at_exec && attribute != NAMED_CURRENT) || size <= skipped || size - skipped >= NAME_SIZE) return;
    bpf_probe_read_user(name.text, BOUND(size - skipped, NAME_SIZE - 1), text + skipped);
    u16 *label = profiles.lookup(&name);
    if (!label) {
        // A stack such as "web//&other" is watched by its first profile.
        bool is_past = false;
#pragma unroll
        for (int at = 0; at < MAX_PROFILE_NAME + 1; at++) {
            is_past |= name.text[at] == '/';
            if (is_past) name.text[at] = 0;
        }
        __builtin_memset(name.text + MAX_PROFILE_NAME + 1, 0, NAME_SIZE - MAX_PROFILE_NAME - 1);
        if (is_past) label = profiles.lookup(&name);
    }
    struct watch *watch = label ? own_watch() : NULL;
    if (!label || !watch) return;
    watch->next_label = *label;
    if (!at_exec) watch->label = *label, watch->active = 1;
}

// Whoever writes an agent's log is an agent, whatever its program is called.
static __always_inline bool writes_a_log(int descriptor) {
    void *file = file_of(descriptor), *dentry = FIELD(file, file, f_path.dentry);
    if (!(FIELD(file, file, f_mode) & FMODE_WRITE)) return false;
    struct name name = {};
    bpf_probe_read_kernel_str(name.text, sizeof(name.text), FIELD(dentry, dentry, d_name.name));
    if (log_names.lookup(&name)) return true;
    for (int depth = 0; depth < 5; depth++) {
        dentry = FIELD(dentry, dentry, d_parent);
        void *inode = FIELD(dentry, dentry, d_inode);
        u64 number = FIELD(inode, inode, i_ino);
        if (log_folders.lookup(&number)) return true;
    }
    return false;
}

static __always_inline u64 argument(void *registers, bool is_compat, u8 place) {
    u64 offset = place == 3 ? offsetof(struct pt_regs, dx)
        : place == 1 ? (is_compat ? offsetof(struct pt_regs, bx) : offsetof(struct pt_regs, di))
        : place == 2 ? (is_compat ? offsetof(struct pt_regs, cx) : offsetof(struct pt_regs, si))
        : is_compat ? offsetof(struct pt_regs, si) : offsetof(struct pt_regs, r10);
    u64 value = 0;
    bpf_probe_read_kernel(&value, sizeof(value), (char *)registers + offset);
    return is_compat ? (u32)value : value;
}
#define ARGUMENT(place) argument(registers, is_compat, place)

RAW_TRACEPOINT_PROBE(sys_exit) {
    void *registers = (void *)ctx->args[0];
    long result = ctx->args[1];
    u64 number = FIELD(pt_regs, registers, orig_ax) & ~__X32_SYSCALL_BIT;
    if (number >= COMPAT_OFFSET) return 0;
    bool is_compat = FIELD(task_struct, bpf_get_current_task(), thread_info.status) & TS_COMPAT;
    int key = number + (is_compat ? COMPAT_OFFSET : 0);
    struct shape *shape = shapes.lookup(&key);
    if (!shape || !shape->kind) return 0;
    if (shape->kind == WRITE) {
        if (result > 0) note_profile(ARGUMENT(1), (char *)ARGUMENT(2), result);
        return 0;
    }
    struct watch *watch = active_watch();
    if (!watch) {
        if (!FOLLOWS_LOGS || shape->kind != OPEN || result < 0 || !writes_a_log(result)) return 0;
        if (!(watch = own_watch())) return 0;
        watch->active = 1;
    }
    u32 tid = bpf_get_current_pid_tgid();
    u8 *hooked = reported.lookup(&tid), kind = shape->kind;
    if (hooked) {
        bool is_this_call = (*hooked & ~AWAITS_RESULT) == kind, awaits = *hooked & AWAITS_RESULT;
        reported.delete(&tid);
        if (is_this_call && !awaits) return 0;
        if (awaits && (is_this_call || kind == SOCKETCALL)) kind = RESULT;
    }
    if ((kind == FAILED_EXEC && result >= 0) || (kind == SOCKETCALL && ARGUMENT(1) != 3)) return 0;
    struct record *record = begin(watch, kind, 0, result);
    if (!record) return 0;
    record->head.syscall = key;
    if (kind == CONNECT) {
        add_address(record, (void *)ARGUMENT(2), (u32)ARGUMENT(3), true);
    } else if (kind == SOCKETCALL) {
        u32 packed[3] = {};
        bpf_probe_read_user(packed, sizeof(packed), (void *)ARGUMENT(2));
        add_address(record, (void *)(u64)packed[1], packed[2], true);
    } else if (kind != RESULT) {
        bool is_opened = kind == OPEN && result >= 0;
        if (shape->detail) record->head.detail = ARGUMENT(shape->detail);
        if (kind == OPEN && number == __NR_openat2) bpf_probe_read_user(&record->head.detail, 8, (void *)ARGUMENT(3));
        // creat has no flags, and always writes.
        bool is_read = (shape->detail || number == __NR_openat2) && !(record->head.detail & CHANGING_FLAGS);
        if (NARROW && kind == OPEN && result == -ENOENT && shape->name && is_read
            && bpf_probe_read_user_str(record->data, PATH_MAX, (void *)ARGUMENT(shape->name)) > 0
            && is_routine_name(record->data))
            return count(ROUTINE);
        if (is_opened) describe_file(record, file_of(result));
        if (kind != OTHER && kind != SYMLINK)
            add_folder(record, 0, is_opened ? result : shape->folder ? ARGUMENT(shape->folder) : AT_FDCWD);
        if (shape->name && !is_opened) add_text(record, 1, (void *)ARGUMENT(shape->name), true);
        if (shape->name2) {
            add_folder(record, 2, shape->folder2 ? ARGUMENT(shape->folder2) : AT_FDCWD);
            add_text(record, 3, (void *)ARGUMENT(shape->name2), true);
        }
    }
    send(record);
    return 0;
}

RAW_TRACEPOINT_PROBE(sched_process_exec) {
    struct comm comm = {};
    bpf_get_current_comm(comm.text, sizeof(comm.text));
    u32 pid = bpf_get_current_pid_tgid() >> 32;
    struct watch *watch = agent_programs.lookup(&comm) ? own_watch() : watched.lookup(&pid);
    if (!watch) return 0;
    watch->active = 1;
    if (watch->next_label) watch->label = watch->next_label;
    void *memory = FIELD(task_struct, bpf_get_current_task(), mm), *file = FIELD(mm_struct, memory, exe_file);
    u64 start = FIELD(mm_struct, memory, arg_start), total = FIELD(mm_struct, memory, arg_end) - start;
    for (u64 done = 0; done < MAX_ARGUMENT_BYTES && done < total; done += ROOM / 2) {
        struct record *piece = begin(watch, ARGUMENTS, 0, done);
        u64 size = BOUND(total - done > ROOM / 2 ? ROOM / 2 : total - done, ROOM - 1);
        if (!piece || bpf_probe_read_user(piece->data, size, (void *)(start + done))) break;
        piece->head.used = size;
        send(piece);
    }
    struct record *record = begin(watch, EXEC, 0, 0);
    if (!record) return 0;
    record->head.detail = total;
    add_folder(record, 0, AT_FDCWD);
    add_text(record, 1, FIELD(linux_binprm, ctx->args[2], filename), false);
    add_path(record, 2, FIELD(file, file, f_path.mnt), FIELD(file, file, f_path.dentry));
    send(record);
    return 0;
}

RAW_TRACEPOINT_PROBE(sched_process_fork) {
    u32 pid = bpf_get_current_pid_tgid() >> 32, child = FIELD(task_struct, ctx->args[1], tgid);
    struct watch *watch = watched.lookup(&pid);
    if (!watch || child == pid) return 0;
    struct watch inherited = *watch;
    if (watched.update(&child, &inherited)) count(LOST);
    struct record *record = watch->active ? begin(watch, FORK, 0, child) : NULL;
    if (record) send(record);
    return 0;
}

RAW_TRACEPOINT_PROBE(sched_process_exit) {
    u32 pid = bpf_get_current_pid_tgid() >> 32;
    struct watch *watch = watched.lookup(&pid);
    if (!watch) return 0;
    void *group = FIELD(task_struct, bpf_get_current_task(), signal);
    struct watch last = *watch;
    // Two threads can both find themselves the last; the one that removes the entry reports.
    if (FIELD(signal_struct, group, live.counter) || watched.delete(&pid) || !last.active) return 0;
    struct record *record = begin(&last, EXIT, 0, 0);
    if (record) send(record);
    return 0;
}
