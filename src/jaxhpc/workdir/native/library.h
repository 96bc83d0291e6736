/* The library that every program of a task loads through LD_PRELOAD. scripts/build_hook.py compiles it.
 *
 * calls.c stands before the C library's functions. It has questions.c ask the supervisor first, links.c hide the
 * mirror's links, and twins.c find the task's own version of a file. All of this may run in a signal handler, after
 * vfork, or inside an allocator. So it allocates nothing, has no lock of its own, and keeps errno.
 */

#define _GNU_SOURCE
#undef _FORTIFY_SOURCE   /* which would define open() in the headers */
#undef _FILE_OFFSET_BITS /* which would rename it */

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stddef.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static inline int starts_with(const char *text, const char *start) { return !strncmp(text, start, strlen(start)); }

static inline int ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && !strcmp(text + strlen(text) - strlen(end), end);
}

/* Room for a real path or a twin. It is less than PATH_MAX, since a thread's stack may be small. */
#define ROOM 1024

/* A `folder` is the descriptor from which a relative path starts, as in openat. */

/* Writes a folder's path and a slash. The path is cut if there is no room, and empty if it is not known. */
static inline char *find_folder(int folder, char *path, size_t room) {
    char link[32] = "/proc/self/cwd", digits[12] = "", *first = digits + 11;
    for (int rest = folder; rest >= 0; rest = rest >= 10 ? rest / 10 : -1) *--first = '0' + rest % 10;
    if (folder >= 0) strcat(strcpy(link, "/proc/self/fd/"), first);
    long length = syscall(SYS_readlinkat, AT_FDCWD, link, path, room - 2);
    strcpy(path + (length < 0 ? 0 : length), length < 0 ? "" : "/");
    return path;
}

#pragma GCC visibility push(hidden)

/* questions.c */
extern const char *mirror; /* it ends in a slash */
int read_settings(void);
int may_be_guarded(const char *path);
void before_look(int folder, const char *path);
int lists_more(const char *twin);
void before_mkdir(int folder, const char *path);
void before_open(int folder, const char *path, int flags);
int is_anothers(int opened, int folder, const char *path, int flags);
void before_rename(int folder, const char *path, int to_folder, const char *to, int flags);
int cross_disks(int folder, const char *path, int to_folder, const char *to, int keeps_source);
void before_remove(int folder, const char *path, int is_folder);
void before_symlink(int folder, const char *path);
void before_start(const char *program, char *const *arguments);
size_t count_of(char *const *texts);
size_t room_for_libraries(char *const *environment);
char *const *guarded(char *const *environment, char **entries, char *libraries);

/* links.c */
extern int hides_links, is_rm;
void start_hiding_links(void);
int lies_in_the_mirror(int folder, const char *path);
const char *seen_through(int folder, const char *path, char target[PATH_MAX]);
const char *to_open(int folder, const char *path, int flags, char target[PATH_MAX]);
int is_listed(DIR *listing, const char *name, unsigned char *type);
int remove_linked_folder(int folder, const char *path);

/* twins.c */
/* A twin stands for a path that the project lacks. It may also hide the project's own file, or its folder. */
enum hiding { NOTHING, A_FILE, A_FOLDER };
extern int leads_to_twins;
int may_be_live(int folder, const char *path);
const char *own_version(int folder, const char *path, enum hiding hiding, char twin[ROOM]);
void return_to_the_mirror(const char *path);
void keep_git_in_the_mirror(void);

#pragma GCC visibility pop
