name: CI
on: [push, pull_request]
permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    env:
      PIP_FIND_LINKS: ${{ vars.CPU_TORCH_WHEELS }}  # optional: a page that lists torch's CPU wheels, to save 3 GB
    steps:
      - name: Make room for the CUDA libraries that torch otherwise brings
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: bash .ci/run

  # Runs once the repository has the variables AWS_ROLE_ARN and AWS_REGION: see docs/deploy.md.
  images:
    if: github.event_name == 'push' && github.ref == 'refs/heads/main' && vars.AWS_ROLE_ARN != ''
    needs: test
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      id-token: write
    strategy:
      matrix:
        image: [frontend, worker]
    steps:
      - name: Make room for the CUDA libraries
        if: matrix.image == 'worker'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/hostedtoolcache
      - uses: actions/checkout@v7
      - uses: aws-actions/configure-aws-credentials@v6
        with:
          role-to-assume: ${{ vars.AWS_ROLE_ARN }}
          aws-region: ${{ vars.AWS_REGION }}
      - uses: aws-actions/amazon-ecr-login@v2
        id: ecr
      - uses: docker/setup-buildx-action@v4
      - uses: docker/build-push-action@v7
        with:
          context: .
          file: Dockerfile.${{ matrix.image }}
          tags: ${{ steps.ecr.outputs.registry }}/paged-${{ matrix.image }}:${{ github.sha }}
          push: true

  wheels:
    if: startsWith(github.ref, 'refs/tags/v')
    needs: test
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip wheel --no-deps --wheel-dir dist . ./engine
      - name: Attach both wheels to a release, if their version is the tag's
        run: gh release create "$GITHUB_REF_NAME" dist/paged_{serving,inference_engine}-"${GITHUB_REF_NAME#v}"-py3-none-any.whl
        env:
          GH_TOKEN: ${{ github.token }}
