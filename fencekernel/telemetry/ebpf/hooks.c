// What only the security hooks show: refusals, the kernel's own copy of a name, and work done through io_uring.
// These probe each hook's return. An LSM program would never see what AppArmor refuses, since AppArmor runs first.

static __always_inline struct record *begin_hook(u16 kind, int verdict) {
    struct watch *watch = active_watch();
    return watch ? begin(watch, kind, FROM_HOOK, verdict) : NULL;
}

static __always_inline int send_from_hook(struct record *record, u8 kind, bool may_yet_fail) {
    u32 tid = record->head.tid;
    u8 note = kind | (may_yet_fail ? AWAITS_RESULT : 0);
    if (may_yet_fail) record->head.marks |= UNFINISHED;
    reported.update(&tid, &note);
    send(record);
    return 0;
}

static __always_inline int report_names(u16 kind, int verdict, const void *folder, void *first, void *second) {
    struct record *record = begin_hook(kind, verdict);
    if (!record) return 0;
    // A rename or a link never crosses a mount.
    void *mnt = FIELD(path, folder, mnt);
    add_path(record, 0, mnt, first);
    if (second) add_path(record, 2, mnt, second);
    if (kind == OPEN) record->head.detail = O_WRONLY;
    return send_from_hook(record, kind, !verdict);
}

// Returns whether a user's read of one of root's files was counted, and so need not be sent.
static __always_inline bool leaves_out(struct record *record, void *file) {
    void *inode = FIELD(file, file, f_inode);
    if (!record->head.uid || record->head.detail & (CHANGING_FLAGS | O_DIRECTORY) || FIELD(inode, inode, i_uid.val))
        return false;
    if (is_routine_name(record->data)) return !count(ROUTINE);
    struct read read = {
        record->head.pid, FIELD(task_struct, bpf_get_current_task(), self_exec_id),
        // Two files of one btrfs can have the same number.
        (u64)inode, FIELD(inode, inode, i_ino),
    };
    u64 now = record->head.time, *before = last_reads.lookup(&read);
    if (before && now - *before < NSEC_PER_SEC) return !count(REPEATED);
    last_reads.update(&read, &now);
    return false;
}

KRETFUNC_PROBE(security_file_open, struct file *file, int verdict) {
    if (!active_watch()) return 0;
    bool is_exec = FIELD(file, file, f_flags) & __FMODE_EXEC;
    if (is_exec && !verdict) return 0;
    struct record *record = begin_hook(OPEN, verdict);
    if (!record) return 0;
    describe_file(record, file);
    long size = bpf_d_path(&file->f_path, record->data, PATH_MAX);
    if (NARROW && size > 0 && !verdict && leaves_out(record, file)) {
        // The tracepoint at the end of the call must not send it either.
        u32 tid = record->head.tid;
        u8 note = OPEN;
        reported.update(&tid, &note);
        return 0;
    }
    if (size > 0) record->head.used = record->head.ends[1] = size;
    else add_path(record, 0, FIELD(file, file, f_path.mnt), FIELD(file, file, f_path.dentry));
    return send_from_hook(record, OPEN, false);
}

// A refused create never reaches security_file_open.
KRETFUNC_PROBE(security_path_mknod, const struct path *folder, struct dentry *name, int mode, int device, int verdict) {
    return verdict ? report_names(OPEN, verdict, folder, name, NULL) : 0;
}

KRETFUNC_PROBE(security_path_mkdir, const struct path *folder, struct dentry *name, int mode, int verdict) {
    return verdict ? report_names(MKDIR, verdict, folder, name, NULL) : 0;
}

KRETFUNC_PROBE(security_path_unlink, const struct path *folder, struct dentry *name, int verdict) {
    return report_names(DELETE, verdict, folder, name, NULL);
}

KRETFUNC_PROBE(security_path_rmdir, const struct path *folder, struct dentry *name, int verdict) {
    return report_names(DELETE, verdict, folder, name, NULL);
}

KRETFUNC_PROBE(security_path_rename, const struct path *folder, struct dentry *name, const struct path *new_folder,
               struct dentry *new_name, int flags, int verdict) {
    return report_names(RENAME, verdict, folder, name, new_name);
}

KRETFUNC_PROBE(security_path_link, struct dentry *name, const struct path *folder, struct dentry *new_name, int verdict) {
    return report_names(LINK, verdict, folder, name, new_name);
}

KRETFUNC_PROBE(security_path_symlink, const struct path *folder, struct dentry *name, const char *text, int verdict) {
    struct record *record = begin_hook(SYMLINK, verdict);
    if (!record) return 0;
    add_text(record, 1, text, false);
    add_path(record, 2, FIELD(path, folder, mnt), name);
    return send_from_hook(record, SYMLINK, !verdict);
}

KRETFUNC_PROBE(security_bprm_creds_for_exec, struct linux_binprm *program, int verdict) {
    struct record *record = verdict ? begin_hook(FAILED_EXEC, verdict) : NULL;
    if (!record) return 0;
    void *file = FIELD(linux_binprm, program, file);
    add_path(record, 0, FIELD(file, file, f_path.mnt), FIELD(file, file, f_path.dentry));
    return send_from_hook(record, FAILED_EXEC, false);
}

KRETFUNC_PROBE(security_socket_create, int family, int type, int protocol, int is_kernels, int verdict) {
    struct record *record = verdict ? begin_hook(SOCKET, verdict) : NULL;
    if (!record) return 0;
    record->head.detail = (u64)type << 32 | (u32)family;
    send(record);
    return 0;
}

KRETFUNC_PROBE(security_socket_connect, void *socket, void *address, int size, int verdict) {
    struct record *record = begin_hook(CONNECT, verdict);
    if (!record) return 0;
    add_address(record, address, (u32)size, false);
    return send_from_hook(record, CONNECT, !verdict);
}
