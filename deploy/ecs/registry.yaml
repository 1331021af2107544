AWSTemplateFormatVersion: "2010-09-09"
Description: paged-serving's image repositories, and the role with which GitHub Actions pushes to them.

Parameters:
  GitHubSubject:
    Type: String
    AllowedPattern: "repo:[^*]+"
    Description: >-
      The OIDC subject that may push: repo:ORG@ORG_ID/REPO@REPO_ID:ref:refs/heads/main, or
      repo:ORG/REPO:ref:refs/heads/main for a repository created before 15 July 2026.
  CreateGitHubProvider:
    Type: String
    AllowedValues: ["true", "false"]
    Default: "true"
    Description: false if this account already trusts token.actions.githubusercontent.com.

Conditions:
  NewProvider: !Equals [!Ref CreateGitHubProvider, "true"]

Resources:
  FrontendRepository:
    Type: AWS::ECR::Repository
    Properties:
      RepositoryName: paged-frontend
      ImageScanningConfiguration: {ScanOnPush: true}

  WorkerRepository:
    Type: AWS::ECR::Repository
    Properties:
      RepositoryName: paged-worker
      ImageScanningConfiguration: {ScanOnPush: true}

  GitHubProvider:
    Type: AWS::IAM::OIDCProvider
    Condition: NewProvider
    Properties:
      Url: https://token.actions.githubusercontent.com
      ClientIdList: [sts.amazonaws.com]

  PushRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: sts:AssumeRoleWithWebIdentity
            Principal:
              Federated: !If
                - NewProvider
                - !Ref GitHubProvider
                - !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:oidc-provider/token.actions.githubusercontent.com
            Condition:
              StringEquals:
                token.actions.githubusercontent.com:aud: sts.amazonaws.com
                token.actions.githubusercontent.com:sub: !Ref GitHubSubject
      Policies:
        - PolicyName: push
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - {Effect: Allow, Action: "ecr:GetAuthorizationToken", Resource: "*"}
              - Effect: Allow
                Action:
                  - ecr:BatchCheckLayerAvailability
                  - ecr:BatchGetImage
                  - ecr:CompleteLayerUpload
                  - ecr:GetDownloadUrlForLayer
                  - ecr:InitiateLayerUpload
                  - ecr:PutImage
                  - ecr:UploadLayerPart
                Resource: [!GetAtt FrontendRepository.Arn, !GetAtt WorkerRepository.Arn]

Outputs:
  PushRoleArn:
    Description: The value of the GitHub repository's AWS_ROLE_ARN variable.
    Value: !GetAtt PushRole.Arn
