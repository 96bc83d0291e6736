/* Leads a program that has gone to the live project, as with `cd ~/project`, to the task's own version of a file.
 *
 * A file's twin is the same path in the mirror.
 */

#include "library.h"

/* Writes two texts as one path. Says whether there was room. */
static int join(char path[PATH_MAX], const char *start, const char *end) {
    return strlen(start) + strlen(end) < PATH_MAX && strcat(strcpy(path, start), end);
}

static int is_a_file(const char *path, struct stat *status) {
    return !syscall(SYS_newfstatat, AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW) && S_ISREG(status->st_mode);
}

/* Is quick, since every file that a program uses passes here. */
int may_be_live(int folder, const char *path) {
    if (!may_be_guarded(path) || starts_with(path, mirror)) return 0;
    if (*path == '/' || strstr(path, "../")) return 1;
    char start[1024];
    int error = errno, is_in_the_mirror = starts_with(find_folder(folder, start, sizeof start), mirror);
    errno = error;
    return !is_in_the_mirror;
}

/* Says whether an absolute path is that of a frozen file, of which the task still has its copy. */
static int is_frozen(const char *live, char twin[PATH_MAX]) {
    struct stat status;
    if (!starts_with(live, project) || strstr(live, "/../")) return 0;
    return join(twin, frozen_folder, live + strlen(project)) && is_a_file(twin, &status) &&
           join(twin, mirror, live + 1) && is_a_file(twin, &status) && lies_in_the_mirror(AT_FDCWD, twin);
}

static long long nanoseconds(struct timespec time) { return time.tv_sec * 1000000000LL + time.tv_nsec; }

/* Says whether the task has written a file by its relative path, and later than the project's last changed. */
static int has_newer_twin(const char *live, char twin[PATH_MAX]) {
    struct stat own, theirs;
    if (!starts_with(live, project) || !join(twin, mirror, live + 1)) return 0;
    if (!lies_in_the_mirror(AT_FDCWD, twin) || !is_a_file(twin, &own)) return 0;
    if (syscall(SYS_newfstatat, AT_FDCWD, live, &theirs, 0)) return 1;
    return nanoseconds(own.st_mtim) != nanoseconds(theirs.st_mtim) &&
           nanoseconds(own.st_ctim) >= nanoseconds(theirs.st_ctim);
}

/* Returns the twin of a frozen file, or else the path itself.
 *
 * For a read, it also returns the twin of any other file. A write to such a path is meant to reach the project.
 */
const char *own_version(int folder, const char *path, int is_read, char twin[PATH_MAX]) {
    char live[PATH_MAX];
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    int error = errno;
    int has_twin = is_frozen(path, twin); /* first as it is written, since a linked folder is frozen under its link */
    if (!has_twin && *find_parent(folder, path, live) && strlen(live) + strlen(name) < PATH_MAX)
        has_twin = is_frozen(strcat(live, name), twin) || (is_read && has_newer_twin(live, twin));
    errno = error;
    return has_twin ? twin : path;
}

/* After a change to "..", goes back into the mirror if that change has led from a linked folder to the live project. */
void return_to_the_mirror(const char *path) {
    if (!hides_links || !starts_with(path, "..")) return;
    char here[PATH_MAX], twin[PATH_MAX];
    int error = errno;
    if (*find_folder(AT_FDCWD, here, PATH_MAX) && !starts_with(here, mirror) && join(twin, mirror, here + 1))
        syscall(SYS_chdir, twin);
    errno = error;
}
