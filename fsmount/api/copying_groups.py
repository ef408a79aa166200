"""What the copy of a group will hold. Only metadata is read, and a map's coordinates."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from fsmount.paths.base import ArrayPath, DatasetPath, Source, UnreadablePath
from fsmount.paths.stored import GroupPath
from fsmount.paths.variables import VariablesPath
from fsmount.store.arrays import Array, Origin
from fsmount.store.arrays.multiscale.image import MultiscaleImage
from fsmount.store.arrays.variables import Variables
from fsmount.store.conventions.geo.variables import placed
from fsmount.store.conventions.labelled import labels
from fsmount.store.conventions.ome.members import LABELS
from fsmount.store.drivers.blueprint import Choices
from fsmount.store.drivers.registry import driver_named_by, driver_to_create
from fsmount.store.drivers.zarr import blueprints
from fsmount.store.errors import MetadataError, ViewError
from fsmount.store.group import Group
from fsmount.store.kv.values import Listing
from fsmount.store.kv.walking import require_listing
from fsmount.store.location import OURS, join
from fsmount.store.writing.bulk import group_metadata, label_copies
from fsmount.store.writing.bulk.group_copy import GroupDesign, Member, PlainObject

log = logging.getLogger(__name__)

_VERSIONS = {"zarr": 3, "ome-zarr": 3, "zarr2": 2}
_MOST_DEPTH = 64


def format_for(format: str | None, url: str) -> str:
    if (name := format or driver_named_by(url) or "zarr") not in _VERSIONS:
        raise ViewError(f"a group is written as {', '.join(_VERSIONS)}, not as {name}")
    driver_to_create(format, url)  # which refuses the names of files
    return name


def design(found: DatasetPath | Array, choices: Choices, format: str) -> GroupDesign:
    """Of a group or a view of one, or of an array among its coordinates."""
    if isinstance(found, Array):
        walk = _Walk(found.origin, choices, format)
        walk.add_view(labels.with_labels(found))
    elif isinstance(found, VariablesPath):
        walk = _Walk(_origin_of(found.source, None, found.modified_ns), choices, format)
        walk.add_view(found.variables)
    elif isinstance(found, GroupPath) and _holds_arrays(found.group):
        walk = _Walk(_origin_of(found.source, found.key, found.modified_ns), choices, format)
        walk.add_group(found, "")
    else:
        members = [name for name, plain_object in found.members().items() if not plain_object]
        listed = ", ".join(members[:10]) or "it has none"
        raise ViewError(f"it is a folder, and no group; name a member with --view ({listed})")
    return walk.finish()


class _Walk:
    def __init__(self, origin: Origin, choices: Choices, format: str) -> None:
        self._design, self._choices, self._version = GroupDesign(origin), choices, _VERSIONS[format]
        self._wants_images = format == "ome-zarr"
        self._groups: dict[str, Mapping[str, Any]] = {}

    def add_view(self, variables: Variables) -> None:
        """With rising longitudes and the transform of the view, as in `dataset.nc`."""
        variables = placed(variables.with_monotonic_longitudes())
        for note in variables.notes:
            log.warning("%s", note)
        self._groups[""] = variables.attributes
        self._add_variables(variables, variables.arrays, "")

    def add_group(self, folder: GroupPath, at: str, *, is_in_an_image: bool = False) -> None:
        if at.count("/") > _MOST_DEPTH:
            raise ViewError(f"its groups are nested more than {_MOST_DEPTH} deep")
        names = _stored_names(folder)
        if folder.group:
            self._groups[at] = folder.group.attributes
        view = None if is_in_an_image else folder.as_variables()
        if view and (view.variables.coordinates or not self._makes_images_in(folder)):
            # A coordinate of a group above stays there, unless that group is left behind.
            own = {n: a for n, a in view.variables.arrays.items() if n in names or not at}
            self._add_variables(view.variables, own, at)
            names = [name for name in names if name not in own]
        self._add_all(folder, names, at, is_in_an_image)

    def finish(self) -> GroupDesign:
        made, groups = self._design, self._groups
        described = [member.array.description for member in made.members.values()]
        group_metadata.require_takers(self._choices, described)
        if self._choices.levels and not any(m.blueprint.method for m in made.members.values()):
            raise ViewError("levels cannot be chosen, as the group holds no image")
        for path in [*made.members, *groups]:  # in N5 and Zarr v2 a plain folder may hold arrays
            while (path := path.rpartition("/")[0]) and path not in made.members:
                groups.setdefault(path, {})
        for path in sorted(groups, reverse=True):
            made.documents |= group_metadata.of_group(path, groups[path], self._version)
        return made

    def _add_all(self, folder: GroupPath, names: list[str], at: str, is_in_an_image: bool) -> None:
        catalog = folder.source.catalog
        add = functools.partial(self._add, folder, at, is_in_an_image)
        catalog.engine.workers.run_all(add, names, waits=catalog.store.waits)

    def _add(self, folder: GroupPath, above: str, is_in_an_image: bool, name: str) -> None:
        source, key, at = folder.source, join(folder.key, name), join(above, name)
        stat = (source.catalog.list(folder.key) or Listing()).files.get(name)
        found = None if stat else folder.member(name)
        if stat:
            self._design.objects[at] = PlainObject(source.catalog.store, key, stat)
        elif isinstance(found, ArrayPath) and isinstance(image := found.array, MultiscaleImage):
            self._add_image(GroupPath(found.source, found.key or "", image.group), image, at)
        elif (
            isinstance(found, ArrayPath)
            and self._makes_images_in(folder)
            and _is_picture(found.array)
        ):
            self._add_pyramid(found.array, at)
        elif isinstance(found, ArrayPath):
            self._add_array(found.array, at, self._choices, is_level=is_in_an_image)
        elif isinstance(found, GroupPath) and (not found.group or _holds_arrays(found.group)):
            self.add_group(found, at, is_in_an_image=is_in_an_image and not found.group)
        elif isinstance(found, UnreadablePath):
            raise MetadataError(f"{at} cannot be copied: {found.reason}")
        elif isinstance(found, GroupPath) or _is_plain_table(found):
            self._add_objects(source, key, at)
        else:
            raise ViewError(f"{at} cannot be copied with its group; copy the members one by one")

    def _makes_images_in(self, folder: GroupPath) -> bool:
        """A plain array in a Zarr is meant as one, as are those of the tables beside an image."""
        return self._wants_images and bool(folder.group and not folder.group.is_zarr)

    def _add_variables(self, variables: Variables, wanted: Mapping[str, Array], at: str) -> None:
        self._design.has_variables, data = True, variables.data
        for name, array in wanted.items():
            choices = self._choices if name in data else Choices(codec=self._choices.codec)
            self._add_array(array, join(at, name), choices, is_variable=True)

    def _add_array(
        self,
        array: Array,
        at: str,
        choices: Choices,
        *,
        is_variable: bool = False,
        is_level: bool = False,
    ) -> None:
        description = array.description
        own = replace(group_metadata.choices_for(description, choices), levels=None)
        with _naming(at):
            if is_level:
                blueprint = blueprints.level(array, own, self._version)
            elif is_variable or description.names_are_stated:
                own = group_metadata.with_full_chunks(description, own)
                blueprint = blueprints.variable(array, own, self._version)
            else:
                blueprint = blueprints.plain(array, own, self._version)
        self._design.members[at] = Member(array, blueprint, {})

    def _add_image(self, folder: GroupPath, image: MultiscaleImage, at: str) -> None:
        """Its stored levels and metadata are kept where they can be. Otherwise it is made anew."""
        if self._choices.levels is None and group_metadata.can_stay_as_it_is(image, self._version):
            self.add_group(folder, at, is_in_an_image=True)
            return
        self._add_pyramid(image, at)
        if image.group.is_zarr:
            remade = {LABELS, *(path.partition("/")[0] for path in image.level_paths)}
            self._add_all(folder, [n for n in _stored_names(folder) if n not in remade], at, False)

    def _add_pyramid(self, image: Array, at: str) -> None:
        with _naming(at):
            if self._version == 2:
                raise ViewError("only an image that is OME-Zarr 0.4 already is written as zarr2")
            array = blueprints.as_image(image)
            choices = group_metadata.choices_for(array.description, self._choices)
            blueprint = label_copies.with_own_colours(array, blueprints.pyramid(array, choices))
            if isinstance(image, MultiscaleImage):
                blueprint = group_metadata.with_other_attributes(blueprint, image)
            warn = functools.partial(log.warning, "%s: the labels %r are not copied: %s", at)
            own_labels = label_copies.design(array, choices, blueprint, warn)
        self._design.members[at] = Member(array, blueprint, own_labels)

    def _add_objects(self, source: Source, key: str, at: str) -> None:
        store = source.catalog.store
        listing = require_listing(store, key)
        for name, stat in listing.files.items():
            if not name.startswith(OURS):
                self._design.objects[join(at, name)] = PlainObject(store, join(key, name), stat)
        for name in listing.folders:
            if not name.startswith(OURS):
                self._add_objects(source, join(key, name), join(at, name))


def _stored_names(folder: GroupPath) -> list[str]:
    """Without the folders that a mount adds, such as `FILE.views`."""
    named, listing = (
        folder.group.children if folder.group else (),
        folder.source.catalog.list(folder.key),
    )
    if listing is None and not named:
        raise ViewError(
            f"{folder.describe()} cannot be copied: the server gives no listing, "
            "and its metadata names no members"
        )
    stored = {*named, *(listing.folders if listing else ()), *(listing.files if listing else ())}
    return [name for name in folder.members() if name in stored]


def _holds_arrays(group: Group | None) -> bool:
    return bool(group and (group.has_zarr_conventions or group.format in ("n5", "implicit")))


def _is_picture(array: Array) -> bool:
    with contextlib.suppress(ViewError):
        blueprints.as_image(array)
        return True
    return False


def _is_plain_table(found: object) -> bool:
    """A lake's log may name its files by where they are."""
    from fsmount.store.drivers.parquet.table import StoredTable  # loads pyarrow

    return isinstance(getattr(found, "table", None), StoredTable)


def _origin_of(source: Source, key: str | None, modified_ns: int) -> Origin:
    store = source.catalog.store
    sources = frozenset([] if key is None else [store.location(key)])
    return Origin(source.catalog.engine, sources, store.is_remote, modified_ns)


@contextlib.contextmanager
def _naming(member: str) -> Iterator[None]:
    try:
        yield
    except ViewError as error:
        raise ViewError(f"{member}: {error}") from None
