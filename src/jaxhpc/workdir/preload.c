/* Asks a task's supervisor before any of the task's programs writes a file, or reads one that may be another's.
 *
 * LD_PRELOAD puts these functions before those of the C library. Each waits for the answer, and then calls the real
 * one. preload.py has the rules. If the supervisor is gone, every call simply goes on.
 *
 * They may run in a signal handler, after vfork, or inside an allocator. So they take no lock and allocate nothing.
 */

#define _GNU_SOURCE
#undef _FORTIFY_SOURCE   /* which would define open() in the headers */
#undef _FILE_OFFSET_BITS /* which would rename it */

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <spawn.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#define SETTINGS "JAXHPC_PRELOAD"
#define LIBRARIES "LD_PRELOAD"
#define MOST_TEXTS 256
#define CREATING (O_WRONLY | O_CREAT | O_TRUNC)
#define LINKING (O_WRONLY | O_CREAT | O_EXCL)

int __open_2(const char *, int), __open64_2(const char *, int);
int __openat_2(int, const char *, int), __openat64_2(int, const char *, int);
int renameat2(int, const char *, int, const char *, unsigned);

#define EACH_FUNCTION(DO)                                                                                    \
    DO(open) DO(open64) DO(openat) DO(openat64) DO(__open_2) DO(__open64_2) DO(__openat_2) DO(__openat64_2)  \
    DO(creat) DO(creat64) DO(fopen) DO(fopen64) DO(freopen) DO(freopen64) DO(truncate) DO(truncate64)        \
    DO(link) DO(linkat) DO(rename) DO(renameat) DO(renameat2) DO(unlink) DO(unlinkat) DO(remove)             \
    DO(execve) DO(execvpe) DO(posix_spawn) DO(posix_spawnp) DO(posix_spawn_file_actions_addopen)
#define DECLARE(name) static __typeof__(name) *real_##name;
#define FIND(name) real_##name = dlsym(RTLD_NEXT, #name);
EACH_FUNCTION(DECLARE)

/* Another library's constructor may call us before ours has run. */
#define REAL(name) (real_##name ? real_##name : (__typeof__(name) *)dlsym(RTLD_NEXT, #name))

/* Settings. Preload.variables in preload.py writes them. */

static int starts_with(const char *text, const char *start) { return !strncmp(text, start, strlen(start)); }

/* Unlike getenv, which bash replaces, this reads any environment. */
static const char *value_in(char *const *entries, const char *start) {
    for (; entries && *entries; entries++)
        if (starts_with(*entries, start)) return *entries + strlen(start);
    return NULL;
}

static char settings_entry[3 * PATH_MAX], settings[3 * PATH_MAX];
static const char *socket_name, *library, *checkpoint_words, *claims_folder;
static long run_began;

__attribute__((constructor)) static void start(void) {
    EACH_FUNCTION(FIND)
    dlerror(); /* an old C library lacks some of them, and the program must not see that error */
    const char *value = value_in(environ, SETTINGS "=");
    if (!value || strlen(SETTINGS "=") + strlen(value) >= sizeof settings) return;
    strcat(strcpy(settings_entry, SETTINGS "="), value);
    char *rest = strcpy(settings, value);
    const char *name = strsep(&rest, " ");
    library = strsep(&rest, " ");
    const char *digits = strsep(&rest, " ");
    checkpoint_words = strsep(&rest, " ");
    claims_folder = rest;
    if (!claims_folder || strlen(name) > 100) return;
    while (*digits >= '0') run_began = 10 * run_began + *digits++ - '0'; /* a new glibc renames strtol */
    socket_name = name;
}

/* Asking. */

enum action { OPEN, RENAME, REMOVE, START };

struct question {
    int action, flags;
    int folders[2]; /* the descriptors from which the first two texts start, if they are relative paths */
};

static void ask(struct question question, const char *const *texts) {
    struct iovec parts[1 + MOST_TEXTS] = {{&question, sizeof question}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 1};
    for (; *texts && message.msg_iovlen <= MOST_TEXTS; texts++)
        parts[message.msg_iovlen++] = (struct iovec){(void *)*texts, strlen(*texts) + 1};
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strcpy(address.sun_path + 1, socket_name);
    size_t length = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(socket_name);

    /* A signal must not let a call through, nor make one fail that could not fail before. */
    long line = syscall(SYS_socket, AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    char must_stop = 0;
    if (line < 0) return;
    if (TEMP_FAILURE_RETRY(syscall(SYS_connect, line, &address, length)) == 0 &&
        TEMP_FAILURE_RETRY(syscall(SYS_sendmsg, line, &message, MSG_NOSIGNAL)) > 0)
        TEMP_FAILURE_RETRY(syscall(SYS_read, line, &must_stop, 1));
    syscall(SYS_close, line);
    if (must_stop) _exit(1);
}

static int may_be_guarded(const char *path) {
    return socket_name && path && *path && !starts_with(path, "/dev/") && !starts_with(path, "/proc/") &&
           !starts_with(path, "/sys/") && !strstr(path, "/site-packages/") && !strstr(path, "__pycache__/");
}

/* Spares the supervisor the reading of data, which is older than the run. */
static int may_be_another_tasks(int folder, const char *path) {
    struct stat status;
    return *claims_folder && !access(claims_folder, F_OK) &&
           !syscall(SYS_newfstatat, folder, path, &status, 0) && status.st_ctime >= run_began;
}

/* The words are apart by commas. One that starts with ^ counts only at the start of the last name. */
static int has_checkpoint_word(const char *path) {
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    for (const char *next = checkpoint_words; *next; next += *next == ',') {
        char word[32] = "";
        size_t length = strcspn(next, ",");
        memcpy(word, next, length < sizeof word ? length : sizeof word - 1);
        if (*word == '^' ? !strncasecmp(name, word + 1, length - 1) : !!strcasestr(path, word)) return 1;
        next += length;
    }
    return 0;
}

static int may_be_a_checkpoint(const char *path) {
    char here[1024];
    return has_checkpoint_word(path) ||
           (*path != '/' && syscall(SYS_getcwd, here, sizeof here - 1) > 0 && has_checkpoint_word(strcat(here, "/")));
}

static int is_python_file(const char *path) {
    const char *suffix = strrchr(path, '.');
    return suffix && !strcmp(suffix, ".py");
}

static void before_open(int folder, const char *path, int flags) {
    if (!may_be_guarded(path) || flags & (O_DIRECTORY | O_PATH)) return;
    int error = errno, writes = flags & (O_WRONLY | O_RDWR);
    if (writes || (!is_python_file(path) && (may_be_a_checkpoint(path) || may_be_another_tasks(folder, path))))
        ask((struct question){OPEN, flags, {folder}}, (const char *[]){path, NULL});
    errno = error;
}

static void before_rename(int folder, const char *path, int to_folder, const char *to) {
    int error = errno;
    if (path && may_be_guarded(to))
        ask((struct question){RENAME, 0, {folder, to_folder}}, (const char *[]){path, to, NULL});
    errno = error;
}

static void before_remove(int folder, const char *path) {
    int error = errno;
    if (may_be_guarded(path) && may_be_another_tasks(folder, path))
        ask((struct question){REMOVE, 0, {folder}}, (const char *[]){path, NULL});
    errno = error;
}

static void before_start(const char *program, char *const *arguments) {
    int error = errno, count = 2;
    const char *search_path = value_in(environ, "PATH=");
    const char *texts[MOST_TEXTS + 1] = {program, search_path ? search_path : ""};
    while (arguments && *arguments && *++arguments && count < MOST_TEXTS) texts[count++] = *arguments;
    /* Python tries each folder of PATH in turn. */
    if (socket_name && program && count > 2 && (!strchr(program, '/') || !access(program, X_OK)))
        ask((struct question){START, 0, {AT_FDCWD}}, texts);
    errno = error;
}

/* Opening. */

/* An allocator that is starting up may open a file, and dlsym would then wait for it for ever. */
#define OPENED(name, folder, ...)                                                                            \
    (before_open(folder, path, flags),                                                                       \
     real_##name ? real_##name(__VA_ARGS__) : (int)syscall(SYS_openat, folder, path, flags, mode))

#define READ_MODE                                                                                            \
    va_list rest;                                                                                            \
    va_start(rest, flags);                                                                                   \
    mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;            \
    va_end(rest)

static int flags_of(const char *mode) {
    int flags = *mode == 'w' ? O_CREAT | O_TRUNC : *mode == 'a' ? O_CREAT | O_APPEND : 0;
    if (strchr(mode, 'x')) flags |= O_EXCL;
    return flags | (strchr(mode, '+') ? O_RDWR : *mode == 'r' ? O_RDONLY : O_WRONLY);
}

/* The C library has each of these twice, and the names with _2 are those of a fortified program. */
#define DEFINE_OPENERS(BITS)                                                                                 \
    int open##BITS(const char *path, int flags, ...) {                                                       \
        READ_MODE;                                                                                           \
        return OPENED(open##BITS, AT_FDCWD, path, flags, mode);                                              \
    }                                                                                                        \
    int openat##BITS(int folder, const char *path, int flags, ...) {                                         \
        READ_MODE;                                                                                           \
        return OPENED(openat##BITS, folder, folder, path, flags, mode);                                      \
    }                                                                                                        \
    int __open##BITS##_2(const char *path, int flags) {                                                      \
        mode_t mode = 0;                                                                                     \
        return OPENED(__open##BITS##_2, AT_FDCWD, path, flags);                                              \
    }                                                                                                        \
    int __openat##BITS##_2(int folder, const char *path, int flags) {                                        \
        mode_t mode = 0;                                                                                     \
        return OPENED(__openat##BITS##_2, folder, folder, path, flags);                                      \
    }                                                                                                        \
    int creat##BITS(const char *path, mode_t mode) {                                                         \
        int flags = CREATING;                                                                                \
        return OPENED(creat##BITS, AT_FDCWD, path, mode);                                                    \
    }                                                                                                        \
    FILE *fopen##BITS(const char *path, const char *mode) {                                                  \
        before_open(AT_FDCWD, path, flags_of(mode));                                                         \
        return REAL(fopen##BITS)(path, mode);                                                                \
    }                                                                                                        \
    FILE *freopen##BITS(const char *path, const char *mode, FILE *stream) {                                  \
        before_open(AT_FDCWD, path, flags_of(mode));                                                         \
        return REAL(freopen##BITS)(path, mode, stream);                                                      \
    }                                                                                                        \
    int truncate##BITS(const char *path, off##BITS##_t size) {                                               \
        before_open(AT_FDCWD, path, O_WRONLY);                                                               \
        return REAL(truncate##BITS)(path, size);                                                             \
    }

DEFINE_OPENERS()
DEFINE_OPENERS(64)

int posix_spawn_file_actions_addopen(
    posix_spawn_file_actions_t *actions, int descriptor, const char *path, int flags, mode_t mode) {
    before_open(AT_FDCWD, path, flags);
    return REAL(posix_spawn_file_actions_addopen)(actions, descriptor, path, flags, mode);
}

/* Linking, renaming and removing. */

int link(const char *path, const char *to) {
    before_open(AT_FDCWD, to, LINKING);
    return REAL(link)(path, to);
}

int linkat(int folder, const char *path, int to_folder, const char *to, int flags) {
    before_open(to_folder, to, LINKING);
    return REAL(linkat)(folder, path, to_folder, to, flags);
}

int rename(const char *path, const char *to) {
    before_rename(AT_FDCWD, path, AT_FDCWD, to);
    return REAL(rename)(path, to);
}

int renameat(int folder, const char *path, int to_folder, const char *to) {
    before_rename(folder, path, to_folder, to);
    return REAL(renameat)(folder, path, to_folder, to);
}

int renameat2(int folder, const char *path, int to_folder, const char *to, unsigned flags) {
    before_rename(folder, path, to_folder, to);
    if (!real_renameat2) return syscall(SYS_renameat2, folder, path, to_folder, to, flags); /* glibc before 2.28 */
    return real_renameat2(folder, path, to_folder, to, flags);
}

int unlink(const char *path) {
    before_remove(AT_FDCWD, path);
    return REAL(unlink)(path);
}

int unlinkat(int folder, const char *path, int flags) {
    before_remove(folder, path);
    return REAL(unlinkat)(folder, path, flags);
}

int remove(const char *path) {
    before_remove(AT_FDCWD, path);
    return REAL(remove)(path);
}

/* Starting a program. */

static size_t count_of(char *const *entries) {
    size_t count = 0;
    while (entries && entries[count]) count++;
    return count;
}

/* Keeps a program guarded that is given its own environment or LD_PRELOAD. Empty settings mean that it is not ours. */
static char *const *guarded(char *const *given, char **entries, char *libraries) {
    const char *its_settings = value_in(given, SETTINGS "="), *its_libraries = value_in(given, LIBRARIES "=");
    if (!socket_name || (its_settings && strcmp(its_settings, settings_entry + strlen(SETTINGS "=")))) return given;
    size_t count = 0;
    for (; given && *given; given++)
        if (!starts_with(*given, LIBRARIES "=")) entries[count++] = *given;
    strcat(strcpy(libraries, LIBRARIES "="), its_libraries ? its_libraries : "");
    if (!strstr(libraries, library)) strcat(strcat(libraries, its_libraries ? ":" : ""), library);
    entries[count++] = libraries;
    if (!its_settings) entries[count++] = settings_entry;
    entries[count] = NULL;
    return entries;
}

#define STARTED(name, ...)                                                                                   \
    const char *its_libraries = value_in(environment, LIBRARIES "=");                                        \
    char *entries[count_of(environment) + 3];                                                                \
    char libraries[sizeof LIBRARIES "=:" + strlen(its_libraries ? its_libraries : "") + PATH_MAX];           \
    before_start(program, arguments);                                                                        \
    return REAL(name)(__VA_ARGS__, arguments, guarded(environment, entries, libraries))

int execve(const char *program, char *const *arguments, char *const *environment) { STARTED(execve, program); }
int execvpe(const char *program, char *const *arguments, char *const *environment) { STARTED(execvpe, program); }
int execv(const char *program, char *const *arguments) { return execve(program, arguments, environ); }
int execvp(const char *program, char *const *arguments) { return execvpe(program, arguments, environ); }

int posix_spawn(pid_t *child, const char *program, const posix_spawn_file_actions_t *actions,
                const posix_spawnattr_t *attributes, char *const *arguments, char *const *environment) {
    STARTED(posix_spawn, child, program, actions, attributes);
}

int posix_spawnp(pid_t *child, const char *program, const posix_spawn_file_actions_t *actions,
                 const posix_spawnattr_t *attributes, char *const *arguments, char *const *environment) {
    STARTED(posix_spawnp, child, program, actions, attributes);
}
