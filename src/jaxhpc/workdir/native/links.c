/* Makes each link of the mirror look like the file or folder to which it leads.
 *
 * Otherwise `find` and `du` would pass over the data, `tar` would store a link, and `cp -r` would make a second link,
 * through which a script then edits or deletes what it takes for a copy.
 */

#include "library.h"

#define LINK_MARK "/./" /* as in links.py */

static int hides_links;

/* The linked folder that a walk has last entered, and the folder of the mirror from which it came. */
static struct stat entered;
static char came_from[PATH_MAX];

/* Some programs must see the links. With them, rm leaves the project's files alone, and uv and pixi leave the user's
 * environment alone. Python has guard.py, and may be jaxhpc itself as it takes a mirror down. */
void start_hiding_links(void) {
    const char *name = program_invocation_short_name;
    hides_links = strcmp(name, "rm") && strcmp(name, "uv") && strcmp(name, "pixi") && !dlsym(RTLD_DEFAULT, "Py_Initialize");
}

/* Returns where one of our links leads, or else the path itself. */
const char *seen_through(int folder, const char *path, char target[PATH_MAX]) {
    if (!hides_links || !path || !*path) return path;
    int error = errno;
    long length = syscall(SYS_readlinkat, folder, path, target, PATH_MAX - 1);
    errno = error;
    target[length < 0 ? 0 : length] = '\0';
    /* SQLite must see the link, to keep its journal beside the database, where other tasks look for it. */
    int is_database = ends_with(target, ".db") || ends_with(target, ".sqlite") || ends_with(target, ".sqlite3");
    return starts_with(target, LINK_MARK) && !is_database ? target : path;
}

/* Returns the user's own link, if one of ours leads to one. Otherwise `realpath` may as well go on to the project. */
const char *users_link(int folder, const char *path, char target[PATH_MAX]) {
    struct stat status;
    int error = errno;
    int leads_to_a_link = seen_through(folder, path, target) != path &&
                          !syscall(SYS_newfstatat, AT_FDCWD, target, &status, AT_SYMLINK_NOFOLLOW) &&
                          S_ISLNK(status.st_mode);
    errno = error;
    return leads_to_a_link ? target : path;
}

static void note_the_way_back(int folder, const char *target) {
    find_folder(folder, came_from, sizeof came_from);
    if (syscall(SYS_newfstatat, AT_FDCWD, target, &entered, 0)) *came_from = '\0';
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
    if (found != path && flags & O_DIRECTORY && !strchr(path, '/')) note_the_way_back(folder, found);
    if (hides_links && path && !strcmp(path, "..") && is_the_entered(folder)) found = came_from;
    errno = error;
    return found;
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
