/* The functions of the C library that we stand before. Each ends by calling the real one. */

#include "library.h"

#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/xattr.h>

#define CREATING (O_WRONLY | O_CREAT | O_TRUNC)
#define LINKING (O_WRONLY | O_CREAT | O_EXCL)

/* A header has only some of these, according to its age. Those with _2 are for fortified programs. */
struct statx;
int __open_2(const char *, int), __open64_2(const char *, int);
int __openat_2(int, const char *, int), __openat64_2(int, const char *, int);
int __xstat(int, const char *, struct stat *), __xstat64(int, const char *, struct stat64 *);
int __lxstat(int, const char *, struct stat *), __lxstat64(int, const char *, struct stat64 *);
int __fxstatat(int, int, const char *, struct stat *, int), __fxstatat64(int, int, const char *, struct stat64 *, int);
int statx(int, const char *, int, unsigned, struct statx *);
int renameat2(int, const char *, int, const char *, unsigned);

/* The C library has many of them twice, for 32-bit and 64-bit offsets. */
#define TWICE(DO, name) DO(name) DO(name##64)
#define EACH_FUNCTION(DO)                                                                                    \
    TWICE(DO, open) TWICE(DO, openat) DO(__open_2) DO(__open64_2) DO(__openat_2) DO(__openat64_2)            \
    TWICE(DO, creat) TWICE(DO, fopen) TWICE(DO, freopen) TWICE(DO, truncate) TWICE(DO, readdir) DO(statx)    \
    TWICE(DO, stat) TWICE(DO, lstat) TWICE(DO, fstatat)                                                      \
    TWICE(DO, __xstat) TWICE(DO, __lxstat) TWICE(DO, __fxstatat)                                             \
    DO(readlink) DO(readlinkat) DO(chdir) DO(symlink) DO(symlinkat) DO(opendir) DO(mkdir) DO(mkdirat)        \
    DO(access) DO(faccessat) DO(chmod) DO(fchmodat) DO(utimensat)                                            \
    DO(listxattr) DO(llistxattr) DO(getxattr) DO(lgetxattr)                                                  \
    DO(link) DO(linkat) DO(rename) DO(renameat) DO(renameat2) DO(unlink) DO(unlinkat) DO(remove) DO(rmdir)   \
    DO(execve) DO(execvpe) DO(posix_spawn) DO(posix_spawnp) DO(posix_spawn_file_actions_addopen)
#define DECLARE(name) static __typeof__(name) *real_##name;
#define FIND(name) real_##name = dlsym(RTLD_NEXT, #name);
EACH_FUNCTION(DECLARE)

/* Another library's constructor may call us before ours has run. */
#define REAL(name) (real_##name ? real_##name : (__typeof__(name) *)dlsym(RTLD_NEXT, #name))
/* A program may look for a function that an old C library lacks, and find ours. */
#define IF_THERE(name, ...) (REAL(name) ? REAL(name)(__VA_ARGS__) : (errno = ENOSYS, -1))

__attribute__((constructor)) static void start(void) {
    int error = errno;
    EACH_FUNCTION(FIND)
    if (read_settings()) start_hiding_links();
    dlerror(); /* the program must not see that some were missing */
    errno = error;
}

/* Puts the task's own version in the place of a path. The room for it is taken only when needed, since a signal
 * handler's stack may be small. */
#define USE_OWN_VERSION(folder, path, hiding)                                                                  \
    int path##_may_be_live = may_be_live(folder, path);                                                      \
    char twin_of_##path[path##_may_be_live ? ROOM : 1];                                                  \
    if (path##_may_be_live) path = own_version(folder, path, hiding, twin_of_##path)

/* Opening. */

#define BEFORE_OPEN(folder, flags)                                                                           \
    USE_OWN_VERSION(folder, path, A_FILE);                                                                   \
    before_open(folder, path, flags)

/* For a call that cannot be made twice. */
#define BEFORE_ONLY_OPEN(folder, flags)                                                                      \
    BEFORE_OPEN(folder, flags);                                                                              \
    is_anothers(-1, folder, path, flags)

/* An allocator that is starting up may open a file, and dlsym would then wait for it for ever. */
#define OPEN(name, folder, ...)                                                                              \
    char target[flags & (O_NOFOLLOW | O_EXCL) ? PATH_MAX : 1];                                               \
    BEFORE_OPEN(folder, flags);                                                                              \
    const char *given = path;                                                                                \
    for (int is_first = 1;; is_first = 0) {                                                                  \
        if (flags & (O_NOFOLLOW | O_EXCL)) path = to_open(folder, given, flags, target);                     \
        int opened = real_##name ? real_##name(__VA_ARGS__) : syscall(SYS_openat, folder, path, flags, mode); \
        if (opened < 0 || !is_first || !is_anothers(opened, folder, given, flags)) return opened;            \
        syscall(SYS_close, opened);                                                                          \
    }

#define READ_MODE                                                                                            \
    va_list rest;                                                                                            \
    va_start(rest, flags);                                                                                   \
    mode_t mode = va_arg(rest, mode_t); /* if none was given, none is used */                                \
    va_end(rest)

static int flags_of(const char *mode) {
    int flags = *mode == 'w' ? O_CREAT | O_TRUNC : *mode == 'a' ? O_CREAT | O_APPEND : 0;
    if (strchr(mode, 'x')) flags |= O_EXCL;
    return flags | (strchr(mode, '+') ? O_RDWR : *mode == 'r' ? O_RDONLY : O_WRONLY);
}

#define DEFINE_OPENERS(BITS)                                                                                 \
    int open##BITS(const char *path, int flags, ...) {                                                       \
        READ_MODE;                                                                                           \
        OPEN(open##BITS, AT_FDCWD, path, flags, mode);                                                       \
    }                                                                                                        \
    int openat##BITS(int folder, const char *path, int flags, ...) {                                         \
        READ_MODE;                                                                                           \
        OPEN(openat##BITS, folder, folder, path, flags, mode);                                               \
    }                                                                                                        \
    int __open##BITS##_2(const char *path, int flags) {                                                      \
        mode_t mode = 0;                                                                                     \
        OPEN(__open##BITS##_2, AT_FDCWD, path, flags);                                                       \
    }                                                                                                        \
    int __openat##BITS##_2(int folder, const char *path, int flags) {                                        \
        mode_t mode = 0;                                                                                     \
        OPEN(__openat##BITS##_2, folder, folder, path, flags);                                               \
    }                                                                                                        \
    int creat##BITS(const char *path, mode_t mode) {                                                         \
        int flags = CREATING;                                                                                \
        OPEN(creat##BITS, AT_FDCWD, path, mode);                                                             \
    }                                                                                                        \
    FILE *fopen##BITS(const char *path, const char *mode) {                                                  \
        BEFORE_OPEN(AT_FDCWD, flags_of(mode));                                                               \
        FILE *file = REAL(fopen##BITS)(path, mode);                                                          \
        if (!file || !is_anothers(fileno(file), AT_FDCWD, path, flags_of(mode))) return file;                \
        fclose(file);                                                                                        \
        return REAL(fopen##BITS)(path, mode);                                                                \
    }                                                                                                        \
    FILE *freopen##BITS(const char *path, const char *mode, FILE *stream) {                                  \
        BEFORE_ONLY_OPEN(AT_FDCWD, flags_of(mode));                                                          \
        return REAL(freopen##BITS)(path, mode, stream);                                                      \
    }                                                                                                        \
    int truncate##BITS(const char *path, off##BITS##_t size) {                                               \
        BEFORE_OPEN(AT_FDCWD, O_WRONLY);                                                                     \
        return REAL(truncate##BITS)(path, size);                                                             \
    }

DEFINE_OPENERS()
DEFINE_OPENERS(64)

int posix_spawn_file_actions_addopen(
    posix_spawn_file_actions_t *actions, int descriptor, const char *path, int flags, mode_t mode) {
    BEFORE_ONLY_OPEN(AT_FDCWD, flags);
    return REAL(posix_spawn_file_actions_addopen)(actions, descriptor, path, flags, mode);
}

/* Looking at a file or a link, and listing a folder. */

#define LOOK(name, folder, flags, ...)                                                                       \
    char target[flags & AT_SYMLINK_NOFOLLOW ? PATH_MAX : 1];                                                 \
    USE_OWN_VERSION(folder, path, A_FILE);                                                                   \
    if (flags & AT_SYMLINK_NOFOLLOW) path = seen_through(folder, path, target);                              \
    else before_look(folder, path);                                                                          \
    return IF_THERE(name, __VA_ARGS__)

#define DEFINE_LOOKERS(BITS)                                                                                 \
    int stat##BITS(const char *path, struct stat##BITS *status) {                                            \
        LOOK(stat##BITS, AT_FDCWD, 0, path, status);                                                         \
    }                                                                                                        \
    int __xstat##BITS(int version, const char *path, struct stat##BITS *status) {                            \
        LOOK(__xstat##BITS, AT_FDCWD, 0, version, path, status);                                             \
    }                                                                                                        \
    int lstat##BITS(const char *path, struct stat##BITS *status) {                                           \
        LOOK(lstat##BITS, AT_FDCWD, AT_SYMLINK_NOFOLLOW, path, status);                                      \
    }                                                                                                        \
    int fstatat##BITS(int folder, const char *path, struct stat##BITS *status, int flags) {                  \
        LOOK(fstatat##BITS, folder, flags, folder, path, status, flags);                                     \
    }                                                                                                        \
    int __lxstat##BITS(int version, const char *path, struct stat##BITS *status) {                           \
        LOOK(__lxstat##BITS, AT_FDCWD, AT_SYMLINK_NOFOLLOW, version, path, status);                          \
    }                                                                                                        \
    int __fxstatat##BITS(int version, int folder, const char *path, struct stat##BITS *status, int flags) {  \
        LOOK(__fxstatat##BITS, folder, flags, version, folder, path, status, flags);                         \
    }                                                                                                        \
    struct dirent##BITS *readdir##BITS(DIR *listing) {                                                       \
        struct dirent##BITS *entry;                                                                          \
        do entry = REAL(readdir##BITS)(listing);                                                             \
        while (entry && !is_listed(listing, entry->d_name, &entry->d_type));                                 \
        return entry;                                                                                        \
    }

DEFINE_LOOKERS()
DEFINE_LOOKERS(64)

int statx(int folder, const char *path, int flags, unsigned wanted, struct statx *status) {
    LOOK(statx, folder, flags, folder, path, flags, wanted, status);
}

int access(const char *path, int mode) { LOOK(access, AT_FDCWD, 0, path, mode); }

int faccessat(int folder, const char *path, int mode, int flags) {
    LOOK(faccessat, folder, flags, folder, path, mode, flags);
}

DIR *opendir(const char *path) {
    USE_OWN_VERSION(AT_FDCWD, path, A_FOLDER);
    return REAL(opendir)(path);
}

ssize_t readlink(const char *path, char *text, size_t room) {
    char target[PATH_MAX];
    return REAL(readlink)(seen_through(AT_FDCWD, path, target), text, room);
}

ssize_t readlinkat(int folder, const char *path, char *text, size_t room) {
    char target[PATH_MAX];
    return REAL(readlinkat)(folder, seen_through(folder, path, target), text, room);
}

int chdir(const char *path) {
    USE_OWN_VERSION(AT_FDCWD, path, NOTHING);
    if (REAL(chdir)(path)) return -1;
    return_to_the_mirror(path);
    return 0;
}

/* A file's mode, times and attributes. */

#define ON_OWN_VERSION(name, folder, ...)                                                                    \
    USE_OWN_VERSION(folder, path, A_FILE);                                                                   \
    return REAL(name)(__VA_ARGS__)

int chmod(const char *path, mode_t mode) { ON_OWN_VERSION(chmod, AT_FDCWD, path, mode); }

int fchmodat(int folder, const char *path, mode_t mode, int flags) {
    ON_OWN_VERSION(fchmodat, folder, folder, path, mode, flags);
}

int utimensat(int folder, const char *path, const struct timespec times[2], int flags) {
    ON_OWN_VERSION(utimensat, folder, folder, path, times, flags);
}

#define DEFINE_ATTRIBUTE_READERS(L)                                                                          \
    ssize_t L##listxattr(const char *path, char *names, size_t room) {                                       \
        ON_OWN_VERSION(L##listxattr, AT_FDCWD, path, names, room);                                           \
    }                                                                                                        \
    ssize_t L##getxattr(const char *path, const char *name, void *value, size_t room) {                      \
        ON_OWN_VERSION(L##getxattr, AT_FDCWD, path, name, value, room);                                      \
    }

DEFINE_ATTRIBUTE_READERS()
DEFINE_ATTRIBUTE_READERS(l)

/* Making a folder, linking, renaming and removing. */

#define MKDIR(name, folder, ...)                                                                             \
    char target[PATH_MAX];                                                                                   \
    USE_OWN_VERSION(folder, path, NOTHING);                                                               \
    before_mkdir(folder, path);                                                                              \
    path = seen_through(folder, path, target); /* the link may have outlived its folder */                   \
    return REAL(name)(__VA_ARGS__)

int mkdir(const char *path, mode_t mode) { MKDIR(mkdir, AT_FDCWD, path, mode); }
int mkdirat(int folder, const char *path, mode_t mode) { MKDIR(mkdirat, folder, folder, path, mode); }

int symlink(const char *target, const char *path) {
    before_symlink(AT_FDCWD, path);
    return REAL(symlink)(target, path);
}

int symlinkat(const char *target, int folder, const char *path) {
    before_symlink(folder, path);
    return REAL(symlinkat)(target, folder, path);
}

#define LINK(name, folder, to_folder, ...)                                                                   \
    char target[PATH_MAX];                                                                                   \
    BEFORE_ONLY_OPEN(folder, O_RDONLY);                                                                      \
    before_open(to_folder, to, LINKING);                                                                     \
    path = seen_through(folder, path, target);                                                               \
    return REAL(name)(__VA_ARGS__) ? cross_disks(folder, path, to_folder, to, 1) : 0

int link(const char *path, const char *to) { LINK(link, AT_FDCWD, AT_FDCWD, path, to); }

int linkat(int folder, const char *path, int to_folder, const char *to, int flags) {
    LINK(linkat, folder, to_folder, folder, path, to_folder, to, flags);
}

#define RENAME(name, folder, to_folder, flags, ...)                                                          \
    USE_OWN_VERSION(folder, path, NOTHING);                                                               \
    USE_OWN_VERSION(to_folder, to, A_FILE);                                                                  \
    before_rename(folder, path, to_folder, to, flags);                                                       \
    if (!IF_THERE(name, __VA_ARGS__)) return 0;                                                              \
    return flags ? -1 : cross_disks(folder, path, to_folder, to, 0)

int rename(const char *path, const char *to) { RENAME(rename, AT_FDCWD, AT_FDCWD, 0, path, to); }

int renameat(int folder, const char *path, int to_folder, const char *to) {
    RENAME(renameat, folder, to_folder, 0, folder, path, to_folder, to);
}

int renameat2(int folder, const char *path, int to_folder, const char *to, unsigned flags) {
    RENAME(renameat2, folder, to_folder, flags, folder, path, to_folder, to, flags);
}

#define BEFORE_REMOVE(folder, is_folder)                                                                     \
    USE_OWN_VERSION(folder, path, NOTHING);                                                               \
    before_remove(folder, path, is_folder)

int unlink(const char *path) {
    BEFORE_REMOVE(AT_FDCWD, 0);
    return REAL(unlink)(path);
}

int remove(const char *path) {
    BEFORE_REMOVE(AT_FDCWD, 0);
    return REAL(remove)(path);
}

int unlinkat(int folder, const char *path, int flags) {
    BEFORE_REMOVE(folder, flags & AT_REMOVEDIR);
    if (!REAL(unlinkat)(folder, path, flags)) return 0;
    return flags & AT_REMOVEDIR ? remove_linked_folder(folder, path) : -1;
}

int rmdir(const char *path) {
    BEFORE_REMOVE(AT_FDCWD, 1);
    return REAL(rmdir)(path) ? remove_linked_folder(AT_FDCWD, path) : 0;
}

/* Starting a program. */

#define START(name, ...)                                                                                     \
    char *entries[count_of(environment) + 3], libraries[room_for_libraries(environment)];                    \
    int is_a_path = program && strchr(program, '/') && may_be_live(AT_FDCWD, program);                       \
    char twin[is_a_path ? ROOM : 1];                                                                     \
    if (is_a_path) program = own_version(AT_FDCWD, program, NOTHING, twin);                               \
    before_start(program, arguments);                                                                        \
    return REAL(name)(__VA_ARGS__, arguments, guarded(environment, entries, libraries))

int execve(const char *program, char *const *arguments, char *const *environment) { START(execve, program); }
int execvpe(const char *program, char *const *arguments, char *const *environment) { START(execvpe, program); }
int execv(const char *program, char *const *arguments) { return execve(program, arguments, environ); }
int execvp(const char *program, char *const *arguments) { return execvpe(program, arguments, environ); }

int posix_spawn(pid_t *child, const char *program, const posix_spawn_file_actions_t *actions,
                const posix_spawnattr_t *attributes, char *const *arguments, char *const *environment) {
    START(posix_spawn, child, program, actions, attributes);
}

int posix_spawnp(pid_t *child, const char *program, const posix_spawn_file_actions_t *actions,
                 const posix_spawnattr_t *attributes, char *const *arguments, char *const *environment) {
    START(posix_spawnp, child, program, actions, attributes);
}
