#!/bin/sh
# Commits wheels to the index, a branch that is served as a static site, and pushes it.
# update_index.sh REMOTE BRANCH WHEEL...
set -eu
remote=$1 branch=$2
shift 2
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT

git init --quiet --initial-branch "$branch" "$site"
# A remote that cannot be reached must stop this, rather than pass for one with no releases.
published=$(git ls-remote --heads "$remote" "refs/heads/$branch")
[ -z "$published" ] || git -C "$site" pull --quiet --depth 1 "$remote" "$branch"

sgl-prebuilt index "$@" --output "$site"
touch "$site/.nojekyll"
git -C "$site" add --all
git -C "$site" diff --cached --quiet || git -C "$site" commit --quiet --message "Add wheels"
git -C "$site" push --quiet "$remote" "$branch"
