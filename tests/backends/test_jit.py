"""Cache invalidation of linked kernels."""

from feedline.core.jit import linked_kernel


def test_a_linked_kernel_is_invalidated_by_a_file_in_a_parent_package(tmp_path):
    def get_cache_name(directory, simd_source):
        path = directory / "backends/image/jpeg/scan.py"
        path.parent.mkdir(parents=True)
        path.write_text("def decode_scan(): pass")
        (directory / "backends/image/simd.py").write_text(simd_source)
        namespace = {"__name__": "feedline.backends.image.jpeg.scan"}
        exec(compile(path.read_text(), path, "exec"), namespace)
        return linked_kernel(namespace["decode_scan"]).__qualname__

    original = get_cache_name(tmp_path / "original", "LANES = 16")
    assert get_cache_name(tmp_path / "copy", "LANES = 16") == original
    assert get_cache_name(tmp_path / "edited", "LANES = 32") != original
