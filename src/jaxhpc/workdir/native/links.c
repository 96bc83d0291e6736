/* Makes each link of the task's mirror look like the file or folder to which it leads.
 *
 * Otherwise `find` and `du` would pass over the data, `tar` would store a link, and `cp -r` would make a second link,
 * through which a script then edits or deletes what it takes for a copy.
 */

#include "library.h"

#include <link.h>

#define LINK_MARK "/./" /* as in links.py */

static int hides_links;

/* The linked folder that a walk has last entered, and the folder of the mirror from which it came. */
static struct stat entered;
static char came_from[PATH_MAX];

/* With the links in sight, rm leaves the project's files alone, and uv and pixi leave the user's environment alone. */
void start_hiding_links(void) {
    const char *name = program_invocation_short_name;
    hides_links = strcmp(name, "rm") && strcmp(name, "uv") && strcmp(name, "pixi");
}

/* links.py calls this. */
void jaxhpc_show_links(void) { hides_links = 0; }

/* Writes the real path of the folder that holds a file, as find_folder does. */
static char *find_parent(int folder, const char *path, char parent[PATH_MAX]) {
    const char *slash = strrchr(path, '/');
    strcpy(parent, ".");
    if (slash && slash - path < PATH_MAX - 1) *(char *)mempcpy(parent, path, slash + 1 - path) = '\0';
    long opened = syscall(SYS_openat, folder, parent, O_PATH | O_CLOEXEC);
    if (opened < 0) return strcpy(parent, "");
    find_folder(opened, parent, PATH_MAX);
    syscall(SYS_close, opened);
    return parent;
}

/* Another task's links must stay in sight, or jaxhpc would follow them as it takes that mirror down. */
static int lies_in_the_mirror(int folder, const char *path) {
    char parent[PATH_MAX];
    return starts_with(find_parent(folder, path, parent), mirror);
}

static int is_sqlite(struct dl_phdr_info *library, size_t size __attribute__((unused)), void *program) {
    return !!strcasestr(*library->dlpi_name ? library->dlpi_name : program, "sqlite");
}

/* SQLite must see the link, to keep its journal beside the database, where other tasks look for it. */
static int is_for_sqlite(const char *target) {
    int is_database = ends_with(target, ".db") || ends_with(target, ".sqlite") || ends_with(target, ".sqlite3");
    return is_database && dl_iterate_phdr(is_sqlite, program_invocation_short_name);
}

/* A script that empties runs/ means TensorBoard's files, and must not reach the results of other runs. */
static int is_a_run(const char *target) {
    struct stat status;
    long folder = syscall(SYS_openat, AT_FDCWD, target, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0) return 0;
    int has_record = !syscall(SYS_newfstatat, folder, "submissions", &status, 0) &&
                     !syscall(SYS_newfstatat, folder, "run.json", &status, 0);
    syscall(SYS_close, folder);
    return has_record;
}

/* Returns where one of our links leads, or else the path itself. A path that has our mark asks for the link. */
const char *seen_through(int folder, const char *path, char target[PATH_MAX]) {
    if (!hides_links || !path || !*path || starts_with(path, LINK_MARK)) return path;
    int error = errno;
    long length = syscall(SYS_readlinkat, folder, path, target, PATH_MAX - 1);
    target[length < 0 ? 0 : length] = '\0';
    int is_hidden = starts_with(target, LINK_MARK) && lies_in_the_mirror(folder, path) && !is_for_sqlite(target) &&
                    !is_a_run(target);
    errno = error;
    return is_hidden ? target : path;
}

static int is_the_entered(int folder) {
    struct stat status;
    return *came_from && !syscall(SYS_newfstatat, folder, ".", &status, 0) && status.st_dev == entered.st_dev &&
           status.st_ino == entered.st_ino;
}

/* Returns what to open for a call that follows no link. A walk leaves a folder by "..", and checks where it arrives. */
const char *to_open(int folder, const char *path, int flags, char target[PATH_MAX]) {
    int error = errno;
    const char *found = seen_through(folder, path, target);
    if (found != path && flags & O_DIRECTORY && !strchr(path, '/')) {
        find_folder(folder, came_from, sizeof came_from);
        if (syscall(SYS_newfstatat, AT_FDCWD, target, &entered, 0)) *came_from = '\0';
    }
    if (path && !strcmp(path, "..") && is_the_entered(folder)) found = came_from;
    errno = error;
    return found;
}

/* Says whether a call may read the live project: by an absolute path, or by ".." from a linked folder. */
int may_read_live(const char *path, int flags) {
    if (!hides_links || !path || flags & (O_WRONLY | O_RDWR | O_DIRECTORY | O_PATH)) return 0;
    return starts_with(path, "../") || (starts_with(path, project) && !starts_with(path, mirror));
}

static long long nanoseconds(struct timespec time) { return time.tv_sec * 1000000000LL + time.tv_nsec; }

/* Says whether the task has another version of a file, and got or wrote that after the project's last changed. */
static int has_own_version(const char *twin, const char *live) {
    struct stat own, theirs;
    if (syscall(SYS_newfstatat, AT_FDCWD, twin, &own, AT_SYMLINK_NOFOLLOW) || !S_ISREG(own.st_mode)) return 0;
    if (syscall(SYS_newfstatat, AT_FDCWD, live, &theirs, 0)) return 1;
    return nanoseconds(own.st_mtim) != nanoseconds(theirs.st_mtim) &&
           nanoseconds(own.st_ctim) >= nanoseconds(theirs.st_ctim);
}

/* Returns what such a call must read, such as the frozen copy of a config that was edited while the task waited. */
const char *to_read(int folder, const char *path, char twin[2 * PATH_MAX]) {
    char *live = (char *)mempcpy(twin, mirror, strlen(mirror)) - 1;
    const char *name = strrchr(path, '/') + 1;
    int error = errno;
    int is_live = starts_with(find_parent(folder, path, live), project) && !starts_with(live, mirror);
    int is_replaced = is_live && strlen(live) + strlen(name) < PATH_MAX && has_own_version(twin, strcat(live, name));
    errno = error;
    return is_replaced ? twin : path;
}

/* After a change to "..", goes back into the mirror if that change has led from a linked folder to the live project. */
void return_to_the_mirror(const char *path) {
    if (!hides_links || !starts_with(path, "..")) return;
    char twin[2 * PATH_MAX], *here = (char *)mempcpy(twin, mirror, strlen(mirror)) - 1;
    int error = errno;
    if (*find_folder(AT_FDCWD, here, PATH_MAX) && !starts_with(here, mirror)) syscall(SYS_chdir, twin);
    errno = error;
}

/* Corrects an entry's type. A run's mirrors are not listed, since a walk would go through their links to all else. */
int is_listed(DIR *listing, const char *name, unsigned char *type) {
    if (!hides_links) return 1;
    char target[PATH_MAX];
    struct stat status;
    int error = errno, folder = dirfd(listing);
    int is_of_mirrors = !strcmp(name, ".work") && !syscall(SYS_newfstatat, folder, "run.json", &status, 0);
    if (*type == DT_LNK && seen_through(folder, name, target) != name &&
        !syscall(SYS_newfstatat, AT_FDCWD, target, &status, AT_SYMLINK_NOFOLLOW))
        *type = IFTODT(status.st_mode);
    errno = error;
    return !is_of_mirrors;
}

/* Does what rmdir could not, since the folder is a link. Returns what rmdir would. */
int remove_linked_folder(int folder, const char *path) {
    char target[PATH_MAX];
    if (errno != ENOTDIR || seen_through(folder, path, target) == path) return -1;
    return syscall(SYS_unlinkat, AT_FDCWD, target, AT_REMOVEDIR) ? -1 : syscall(SYS_unlinkat, folder, path, 0);
}
